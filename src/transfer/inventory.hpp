#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "arena/manifest.hpp"
#include "store/directory.hpp"

namespace mstore {

/// The lengths of a model's distinct chunks, which is what it costs an empty store.
using ChunkLengths = std::unordered_map<Digest, std::uint32_t>;

ChunkLengths chunk_lengths(const Catalog& catalog);

/// What a store's models occupy with their checkouts, and would once some of them were gone and one more had
/// come. Unlike a `Census` it goes on past damage. It changes no file.
class Inventory {
 public:
  struct Entry {
    std::set<std::string> names;
    /// Its manifest cannot be read, which would stop gc.
    bool broken = false;
  };

  Inventory(StoreDirectory store, ChunkLengths incoming);

  const std::map<Digest, Entry>& models() const { return models_; }
  /// The paths of the histories that cannot be read.
  const std::vector<std::string>& broken_histories() const { return broken_histories_; }
  void forget(const Digest& model);

  /// Of the incoming chunks that no remaining model has. The three below count these too.
  std::uint64_t missing_bytes() const { return missing_bytes_; }
  std::uint64_t bytes_now() const;
  std::uint64_t bytes_after_gc() const;
  std::uint64_t live_bytes() const { return live_bytes_ + missing_bytes_; }
  /// The segments that gc would leave, and must rewrite to come down to `bytes`. The cheapest are chosen.
  std::set<Digest> segments_to_squeeze(std::uint64_t bytes) const;

 private:
  struct Space {
    std::uint64_t held = 0;
    std::uint64_t live = 0;

    std::uint64_t dead() const { return held > live ? held - live : 0; }
    std::uint64_t left_by_gc() const { return dead() < live ? dead() : 0; }
  };

  void count_history(const Digest& name_hash);
  bool count_model(const Digest& id, int change);
  void count_chunk(const Location& place, const ChunkRecord& chunk, int change);

  const StoreDirectory store_;
  const ChunkLengths incoming_;
  std::map<Digest, Entry> models_;
  std::vector<std::string> broken_histories_;
  std::map<Digest, Space> segments_;
  std::map<Digest, std::uint64_t> checkouts_;
  std::unordered_map<Location, std::int64_t> users_;
  /// Of the incoming chunks.
  std::unordered_map<Digest, std::int64_t> copies_;
  std::uint64_t live_bytes_ = 0;
  std::uint64_t missing_bytes_ = 0;
};

}  // namespace mstore
