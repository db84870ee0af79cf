#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "arena/manifest.hpp"
#include "arena/segment.hpp"
#include "model/source.hpp"
#include "os/gathered_reads.hpp"

namespace mstore {

/// What checking has found so far, so that chunks shared between versions are read once.
class Verdicts {
 public:
  /// Whether the chunk there is sound, if that is known.
  std::optional<bool> find(const Location& location, const Digest& digest, std::uint32_t length) const {
    const auto found = known_.find(location);
    if (found == known_.end() || found->second.digest != digest || found->second.length != length) return {};
    return found->second.sound;
  }
  void add(const Location& location, const Digest& digest, std::uint32_t length, bool sound) {
    known_[location] = {digest, length, sound};
  }

 private:
  struct Verdict {
    Digest digest;
    std::uint32_t length;
    bool sound;
  };
  std::unordered_map<Location, Verdict> known_;
};

/// A manifest with its segments open. Immutable, and thread-safe.
class StoredModel {
 public:
  /// `arena` is the directory of the segments; empty for a `.mstore` file.
  StoredModel(Manifest manifest, std::vector<Segment> segments, std::string arena)
      : manifest_(std::move(manifest)), segments_(std::move(segments)), arena_(std::move(arena)) {}

  const Manifest& manifest() const { return manifest_; }
  const Description& description() const { return manifest_.description(); }
  const std::vector<Segment>& segments() const { return segments_; }
  /// Null if every segment could be opened.
  const Segment* lost_segment() const;

  /// Chunks that follow each other in one segment, or zeros.
  struct Run {
    std::uint64_t position;
    std::uint16_t segment;
    std::uint64_t offset;
    std::uint64_t length;
  };
  /// Checked against the size of its segment too.
  ChunkRecord chunk(std::uint64_t number, const ChunkShape& shape) const;
  ChunkRecord chunk(const fb::Storage& storage, std::uint64_t index) const {
    return chunk(storage.first_chunk() + index, {storage.size(), index});
  }
  /// The runs that hold `length` bytes of a storage from `offset` on.
  std::vector<Run> runs(std::uint32_t storage, std::uint64_t offset, std::uint64_t length) const;

  void read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out,
            os::GatheredReads& gathered) const;
  /// Reads at once, and hashes every chunk that it touches.
  void read_checked(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) const;
  Source::Check check(std::span<const std::uint32_t> storages, bool may_map, Verdicts* verdicts) const;
  /// The message for a chunk that cannot be read or fails its hash.
  std::string damage_to(const ChunkRecord& chunk) const;

 private:
  Manifest manifest_;
  std::vector<Segment> segments_;
  std::string arena_;
};

}  // namespace mstore
