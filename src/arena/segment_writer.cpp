#include "arena/segment_writer.hpp"

#include <fcntl.h>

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
  std::vector<os::ScatteredWriter::Piece> pieces{{0, header_size}};
  pieces.reserve(chunks.size() + 1);
  for (const SegmentChunk& chunk : chunks) pieces.push_back({chunk.offset, chunk.length});
  return pieces;
}

std::uint64_t end_of_body(const std::vector<SegmentChunk>& chunks) {
  return std::uint64_t{chunks.back().offset} + chunks.back().length;
}

Header write_table_and_header(os::FileSystem& file_system, const os::File& file, const Digest& id,
                              const std::vector<SegmentChunk>& chunks) {
  const flatbuffers::FlatBufferBuilder table = encode_table(chunks);
  const Header header =
      header_for(magic::segment, round_up(end_of_body(chunks), 8), finished_bytes(table), id.low);
  file_system.write_all(file, header.table_offset, finished_bytes(table));
  file_system.write_all(file, 0, std::as_bytes(std::span(&header, 1)));
  return header;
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
    : segment_{id, std::move(staged), std::move(chunks)}, body_(segment_.staged, pieces_of(segment_.chunks)) {
  const Header header =
      write_table_and_header(segment_.staged.file_system(), segment_.staged.file(), id, segment_.chunks);
  // Again, since it is part of the first block.
  body_.write(0, std::as_bytes(std::span(&header, 1)));
}

void PlannedSegmentWriter::write(std::size_t chunk, std::span<const std::byte> bytes) {
  body_.write(segment_.chunks[chunk].offset, bytes);
}

void cut_segment_down(os::FileSystem& file_system, const os::File& file, const Digest& id,
                      const std::vector<SegmentChunk>& chunks) {
  file_system.truncate(file, end_of_body(chunks));
  for (std::uint64_t end = header_size; const SegmentChunk& chunk : chunks) {
    // Only a saving, so a refusal is no error.
    if (chunk.offset - end >= chunk_size) {
      ::fallocate(file.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(end),
                  static_cast<off_t>(chunk.offset - end));
    }
    end = std::uint64_t{chunk.offset} + chunk.length;
  }
  write_table_and_header(file_system, file, id, chunks);
}

}  // namespace mstore
