#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "arena/manifest.hpp"
#include "os/staged_file.hpp"

namespace mstore {

struct SegmentChunk {
  Digest digest;
  std::uint32_t offset = 0;
  std::uint32_t length = 0;
};

/// An open file of chunks: a store's segment, or the body of a `.mstore` file. Thread-safe.
struct Segment {
  os::File file;
  Header header;
  /// Why it could not be opened; only `verify` and `gc` go on with such a one.
  std::string problem;

  /// Throws if it is missing or damaged.
  static Segment open(const std::string& path, const Digest& id);
  /// As `open`, but damage goes into `problem`.
  static Segment try_open(const std::string& path, const Digest& id);

  bool holds(std::uint64_t offset, std::uint64_t length) const {
    return problem.empty() && offset >= header_size && fits(offset, length, header.table_offset);
  }
  std::vector<SegmentChunk> read_table() const;
  /// Reads a chunk into `out`. False if it cannot be read, or does not hash to `digest`.
  bool read_sound(std::uint64_t offset, const Digest& digest, std::span<std::byte> out) const;
};

/// A new segment in a store's `tmp/`.
class SegmentWriter {
 public:
  SegmentWriter(const Digest& id, os::StagedFile staged);

  const Digest& id() const { return id_; }
  const std::vector<SegmentChunk>& chunks() const { return chunks_; }
  /// Null once finished.
  os::BlockWriter* body() { return container_ ? &container_->body() : nullptr; }
  os::StagedFile& staged() { return staged_; }

  /// Returns the offset. See `BlockWriter::lend`.
  std::uint64_t append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                       bool lent);
  /// Writes the table, unless that has been done. It does not sync.
  void finish();

 private:
  Digest id_;
  os::StagedFile staged_;
  std::unique_ptr<ContainerWriter> container_;
  std::vector<SegmentChunk> chunks_;
};

}  // namespace mstore
