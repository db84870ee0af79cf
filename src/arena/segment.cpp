#include "arena/segment.hpp"

#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "arena_generated.h"
#include "base/text.hpp"

namespace mstore {
namespace {

std::atomic<std::uint64_t> segment_descriptors = 0;

struct CountedFile : os::File {
  explicit CountedFile(os::File file) : os::File(std::move(file)) { ++segment_descriptors; }
  ~CountedFile() { --segment_descriptors; }
};

bool descriptors_pass(rlim_t quarters) {
  rlimit limit{};
  return segment_descriptors > 8 && ::getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         segment_descriptors > limit.rlim_cur / 4 * quarters;
}

}  // namespace

Segment::Segment(os::File file, const Header& header)
    : path_(file.path()), header_(header), file_(std::make_shared<CountedFile>(std::move(file))) {}

Segment Segment::open(const std::string& path, const Digest& id) {
  std::optional<os::File> file = os::File::open_if_present(path);
  if (!file) {
    throw CorruptError(
        cat(quote(path), " is missing; restore it from a copy, or save the model again and run gc"));
  }
  const Header header = read_header(*file, magic::segment, id.low);
  return {std::move(*file), header};
}

Segment Segment::try_open(const std::string& path, const Digest& id) {
  try {
    return open(path, id);
  } catch (const CorruptError& error) {
    return lost(error.what());
  }
}

Segment Segment::lost(std::string problem) {
  Segment segment;
  segment.problem_ = std::move(problem);
  return segment;
}

void Segment::spare_descriptor(bool may_map) {
  if (!file_ || !descriptors_pass(may_map ? 1 : 3) || !os::mapping_budget_allows(1)) return;
  try {
    pin_ = map(0, body_size(), os::Access::read_only);
    file_.reset();
  } catch (const std::exception&) {
    // With no room for the mapping, the descriptor is the only way to keep the file.
  }
}

std::shared_ptr<const os::File> Segment::file() const {
  if (!pin_) return file_;
  // A segment's name is never given to other bytes.
  std::optional<os::File> reopened = os::File::open_if_present(path_);
  return reopened ? std::make_shared<os::File>(std::move(*reopened)) : nullptr;
}

std::shared_ptr<os::Mapping> Segment::map(std::uint64_t offset, std::uint64_t length,
                                          os::Access access) const {
  const std::shared_ptr<const os::File> source = file();
  if (!source) return nullptr;
  std::shared_ptr<os::Mapping> mapping = os::Mapping::reserve(length, offset % chunk_size, access);
  mapping->overlay(0, *source, offset, length);
  return mapping;
}

void Segment::read(std::uint64_t offset, std::span<std::byte> out) const {
  if (!problem_.empty()) throw CorruptError(problem_);
  if (file_) return file_->read(offset, out);
  if (const std::shared_ptr<const os::File> reopened = file()) return reopened->read(offset, out);
  const std::span<const std::byte> kept = pin_->bytes().subspan(offset, out.size());
  if (!os::populate(kept)) throw SystemError(EIO, "read", path_);
  std::memcpy(out.data(), kept.data(), out.size());
}

void Segment::read(std::uint64_t offset, std::span<std::byte> out, os::GatheredReads& gathered) const {
  file_ ? gathered.add(*file_, offset, out) : read(offset, out);
}

bool Segment::read_sound(std::uint64_t offset, const Digest& digest, std::span<std::byte> out) const {
  if (!holds(offset, out.size())) return false;
  try {
    read(offset, out);
  } catch (const Error&) {
    return false;
  }
  return Digest::of(out) == digest;
}

std::vector<SegmentChunk> Segment::read_table() const {
  const Table table(*file_, header_, false);
  const auto chunks = span_of<SegmentChunk>(table.root<fb::SegmentTable>().chunks(), path_);
  for (const SegmentChunk& chunk : chunks) {
    if (!holds(chunk.offset, chunk.length) || chunk.length > chunk_size ||
        chunk.offset % chunk_alignment != 0) {
      throw_damaged(path_, "its table names an impossible chunk");
    }
  }
  return {chunks.begin(), chunks.end()};
}

}  // namespace mstore
