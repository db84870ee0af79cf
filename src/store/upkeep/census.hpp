#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "arena/manifest.hpp"
#include "store/directory.hpp"

namespace mstore {

/// What a store's refs keep alive, and what its arena holds. Its size follows the number of chunks.
struct Census {
  static constexpr std::uint32_t several = UINT32_MAX;

  struct Name {
    std::string name;
    std::uint64_t versions = 0;
    std::uint64_t logical_bytes = 0;
  };
  struct Chunk {
    Digest digest;
    std::uint32_t length = 0;
    /// The one name that uses it, or `several`.
    std::uint32_t user = 0;
    /// Some user needs it at a mappable offset.
    bool mappable = false;
  };
  struct Tally {
    /// False for one that a manifest names and the arena lacks.
    bool present = false;
    bool readable = false;
    bool table_sound = false;
    std::uint64_t file_size = 0;
    std::uint64_t chunk_bytes = 0;
    std::uint64_t live_bytes = 0;
    /// The ids of the live manifests that name it.
    std::vector<Digest> models;

    std::uint64_t dead_bytes() const { return chunk_bytes - std::min(chunk_bytes, live_bytes); }
    /// Whether gc rewrites or removes it.
    bool wasteful() const { return dead_bytes() >= live_bytes || !table_sound; }
  };

  /// Throws if a ref or a live manifest cannot be read. Without the store's lock, it is only an estimate.
  static Census take(const StoreDirectory& store);

  std::uint64_t dead_bytes() const;

  std::vector<Name> names;
  /// The logical size of each live model.
  std::unordered_map<Digest, std::uint64_t> models;
  std::unordered_map<Location, Chunk> live;
  std::map<Digest, Tally> segments;
};

}  // namespace mstore
