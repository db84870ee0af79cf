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
struct SoundChunks {
  std::unordered_map<Location, Digest> digests;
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
  const std::string& arena() const { return arena_; }

  /// Chunks that follow each other in one segment, or zeros.
  struct Run {
    std::uint64_t position;
    std::uint16_t segment;
    std::uint64_t offset;
    std::uint64_t length;
  };
  /// Checked against the size of its segment too.
  ChunkRecord chunk(const fb::Storage& storage, std::uint64_t index) const;
  /// The runs that hold `length` bytes of a storage from `offset` on.
  std::vector<Run> runs(std::uint32_t storage, std::uint64_t offset, std::uint64_t length) const;

  void read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out,
            os::GatheredReads& gathered) const;
  /// Reads at once, and hashes every chunk that it touches.
  void read_checked(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) const;
  Source::Check check(std::span<const std::uint32_t> storages, bool may_map, SoundChunks* sound) const;

 private:
  std::string damage_to(const ChunkRecord& chunk) const;

  Manifest manifest_;
  std::vector<Segment> segments_;
  std::string arena_;
};

/// One storage of a stored model. A writer can take its digests, and even its places, without reading it.
struct StoredStorage final : ByteReader {
  StoredStorage(std::shared_ptr<const StoredModel> owner, std::uint32_t index)
      : model(std::move(owner)), storage(index) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    model->read_checked(storage, offset, out);
  }

  std::shared_ptr<const StoredModel> model;
  std::uint32_t storage;
};

}  // namespace mstore
