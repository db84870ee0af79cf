#include "arena/segment_writer.hpp"

#include "arena_generated.h"

namespace mstore {
namespace {

flatbuffers::FlatBufferBuilder encode_table(const std::vector<SegmentChunk>& chunks) {
  flatbuffers::FlatBufferBuilder out(chunks.size() * sizeof(SegmentChunk) + 64);
  out.Finish(fb::CreateSegmentTable(
      out,
      out.CreateVectorOfStructs(reinterpret_cast<const fb::SegmentChunk*>(chunks.data()), chunks.size())));
  return out;
}

std::vector<os::ScatteredWriter::Piece> pieces_of(const std::vector<SegmentChunk>& chunks) {
  std::vector<os::ScatteredWriter::Piece> pieces;
  pieces.reserve(chunks.size());
  for (const SegmentChunk& chunk : chunks) pieces.push_back({chunk.offset, chunk.length});
  return pieces;
}

}  // namespace

SegmentWriter::SegmentWriter(const Digest& id, os::StagedFile staged)
    : segment_{id, std::move(staged)}, container_(segment_.staged, true) {}

std::uint64_t SegmentWriter::append(const Digest& digest, std::span<const std::byte> bytes,
                                    std::uint64_t alignment, bool lent) {
  body().pad_to(alignment);
  const std::uint64_t offset = body().size();
  lent ? body().lend(bytes) : body().append(bytes);
  segment_.chunks.push_back(
      {digest, static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(bytes.size())});
  return offset;
}

WrittenSegment SegmentWriter::finish() {
  container_.finish(magic::segment, finished_bytes(encode_table(segment_.chunks)), segment_.id.low);
  return std::move(segment_);
}

PlannedSegmentWriter::PlannedSegmentWriter(const Digest& id, os::StagedFile staged,
                                           std::vector<SegmentChunk> chunks)
    : segment_{id, std::move(staged), std::move(chunks)},
      body_(segment_.staged, pieces_of(segment_.chunks)) {}

void PlannedSegmentWriter::write(std::size_t chunk, std::span<const std::byte> bytes) {
  body_.write(segment_.chunks[chunk].offset, bytes);
}

WrittenSegment PlannedSegmentWriter::finish() {
  const flatbuffers::FlatBufferBuilder table = encode_table(segment_.chunks);
  const Header header =
      header_for(magic::segment, round_up(body_.size(), 8), finished_bytes(table), segment_.id.low);
  const os::StagedFile& out = segment_.staged;
  out.file_system().write_all(out.file(), header.table_offset, finished_bytes(table));
  out.file_system().write_all(out.file(), 0, std::as_bytes(std::span(&header, 1)));
  return std::move(segment_);
}

}  // namespace mstore
