#include "arena/segment.hpp"

#include <cerrno>

#include "arena_generated.h"
#include "base/text.hpp"

namespace mstore {

Segment Segment::open(const std::string& path, const Digest& id) {
  std::optional<os::File> file = os::File::open_if_present(path);
  if (!file) {
    throw CorruptError(
        cat(quote(path), " is missing; restore it from a copy, or save the model again and run gc"));
  }
  const Header header = read_header(*file, magic::segment, id.low);
  return {std::move(*file), header, ""};
}

Segment Segment::try_open(const std::string& path, const Digest& id) {
  try {
    return open(path, id);
  } catch (const CorruptError& error) {
    return {{}, {}, error.what()};
  }
}

std::vector<SegmentChunk> Segment::read_table() const {
  const Table table(file, header, false);
  const auto chunks = table.span<SegmentChunk>(table.root<fb::SegmentTable>().chunks());
  for (const SegmentChunk& chunk : chunks) {
    if (!holds(chunk.offset, chunk.length) || chunk.length > chunk_size ||
        chunk.offset % chunk_alignment != 0) {
      throw_damaged(file.path(), "its table names an impossible chunk");
    }
  }
  return {chunks.begin(), chunks.end()};
}

bool Segment::read_sound(std::uint64_t offset, const Digest& digest, std::span<std::byte> out) const {
  if (!holds(offset, out.size())) return false;
  try {
    file.read(offset, out);
  } catch (const Error&) {
    return false;
  }
  return Digest::of(out) == digest;
}

SegmentWriter::SegmentWriter(const Digest& id, os::StagedFile staged)
    : id_(id), staged_(std::move(staged)), container_(std::make_unique<ContainerWriter>(staged_, true)) {}

std::uint64_t SegmentWriter::append(const Digest& digest, std::span<const std::byte> bytes,
                                    std::uint64_t alignment, bool lent) {
  os::BlockWriter& out = container_->body();
  out.pad_to(alignment);
  const std::uint64_t offset = out.size();
  lent ? out.lend(bytes) : out.append(bytes);
  chunks_.push_back({digest, static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(bytes.size())});
  return offset;
}

void SegmentWriter::finish() {
  if (!container_) return;
  flatbuffers::FlatBufferBuilder out(chunks_.size() * sizeof(SegmentChunk) + 64);
  out.Finish(fb::CreateSegmentTable(
      out,
      out.CreateVectorOfStructs(reinterpret_cast<const fb::SegmentChunk*>(chunks_.data()), chunks_.size())));
  container_->finish(magic::segment, finished_bytes(out), id_.low);
  container_.reset();
}

}  // namespace mstore
