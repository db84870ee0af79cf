#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "arena/manifest.hpp"
#include "os/gathered_reads.hpp"
#include "os/mapping.hpp"

namespace mstore {

struct SegmentChunk {
  Digest digest;
  std::uint32_t offset = 0;
  std::uint32_t length = 0;
};

/// An open file of chunks: a store's segment, or the body of a `.mstore` file. It keeps its bytes when the
/// file is removed. Const calls are thread-safe.
///
/// It is *open*, with a descriptor; *parked*, with a mapping to keep the file alive and a descriptor only for
/// the length of a call; or *lost*, with a `problem`.
class Segment {
 public:
  Segment(os::File file, const Header& header);
  /// Throws if it is missing or damaged.
  static Segment open(const std::string& path, const Digest& id);
  /// As `open`, but damage gives a lost one.
  static Segment try_open(const std::string& path, const Digest& id);
  static Segment lost(std::string problem);

  /// Parks it, if this process's segments hold more than a quarter of its limit on descriptors; or three
  /// quarters, for a reader that would rather have no mapping.
  void spare_descriptor(bool may_map);

  const std::string& path() const { return path_; }
  /// Why it could not be opened; empty if it could.
  const std::string& problem() const { return problem_; }
  /// Where its chunks end.
  std::uint64_t body_size() const { return header_.table_offset; }
  bool holds(std::uint64_t offset, std::uint64_t length) const {
    return problem_.empty() && offset >= header_size && fits(offset, length, body_size());
  }

  /// Null if it is parked and has been removed. It can then be read, but no longer mapped.
  std::shared_ptr<const os::File> file() const;
  /// Null as `file` is. `offset` is a multiple of the page size.
  std::shared_ptr<os::Mapping> map(std::uint64_t offset, std::uint64_t length, os::Access access) const;

  void read(std::uint64_t offset, std::span<std::byte> out) const;
  /// `out` is filled once `gathered` is flushed.
  void read(std::uint64_t offset, std::span<std::byte> out, os::GatheredReads& gathered) const;
  /// Reads a chunk into `out`. False if it cannot be read, or does not hash to `digest`.
  bool read_sound(std::uint64_t offset, const Digest& digest, std::span<std::byte> out) const;
  /// Not for a parked one.
  std::vector<SegmentChunk> read_table() const;

 private:
  Segment() = default;

  std::string path_;
  Header header_;
  std::shared_ptr<const os::File> file_;
  std::shared_ptr<os::Mapping> pin_;
  std::string problem_;
};

}  // namespace mstore
