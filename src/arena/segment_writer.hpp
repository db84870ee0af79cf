#pragma once

#include <memory>
#include <vector>

#include "arena/segment.hpp"
#include "os/scattered_writer.hpp"

namespace mstore {

/// A new segment that is whole, but neither synced nor in the arena.
struct WrittenSegment {
  Digest id;
  os::StagedFile staged;
  std::vector<SegmentChunk> chunks;
};

/// Writes a segment from start to end. For one thread at a time.
class SegmentWriter {
 public:
  SegmentWriter(const Digest& id, os::StagedFile staged);

  const Digest& id() const { return segment_.id; }
  os::BlockWriter& body() { return container_.body(); }

  /// Returns the offset. See `BlockWriter::lend`.
  std::uint64_t append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                       bool lent);
  /// The writer is of no use afterwards.
  WrittenSegment finish();

 private:
  WrittenSegment segment_;
  ContainerWriter container_;
};

/// Writes a segment whose chunks have their offsets already. Its table comes first, so that one that is left
/// unfinished tells what it was to hold.
class PlannedSegmentWriter {
 public:
  /// `chunks` are in the order of their offsets.
  PlannedSegmentWriter(const Digest& id, os::StagedFile staged, std::vector<SegmentChunk> chunks);

  /// Once for each chunk, in any order and from any threads.
  void write(std::size_t chunk, std::span<const std::byte> bytes);
  /// Once every `write` has returned.
  WrittenSegment finish() { return std::move(segment_); }
  /// See `ScatteredWriter::flush`.
  void flush() { body_.flush(); }

 private:
  WrittenSegment segment_;
  os::ScatteredWriter body_;
};

/// Makes an unfinished segment a whole one of some of its chunks, and frees the room of the others.
void cut_segment_down(os::FileSystem& file_system, const os::File& file, const Digest& id,
                      const std::vector<SegmentChunk>& chunks);

}  // namespace mstore
