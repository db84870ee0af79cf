#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "arena/placement.hpp"
#include "base/sha256.hpp"
#include "store/directory.hpp"

namespace mstore {

/// Remembers the SHA-256 of the chunks that have been hashed, in a file under `hashes/` for each segment.
/// What it knows of a segment lapses when that is written to. Thread-safe.
class ChunkHashes {
 public:
  explicit ChunkHashes(StoreDirectory store) : store_(std::move(store)) {}
  ChunkHashes(const ChunkHashes&) = delete;
  ChunkHashes& operator=(const ChunkHashes&) = delete;

  std::optional<Sha256> find(const Location& place, std::uint32_t length);
  /// For a segment that is in the arena.
  void add(const Location& place, std::uint32_t length, const Sha256& hash);
  /// Keeps what has been added for later calls, if the store can be written.
  void save();

  /// Removes the files of segments that have gone.
  static void sweep(const StoreDirectory& store);

 private:
  struct Record {
    std::uint32_t offset;
    std::uint32_t length;
    Sha256 hash;
  };
  struct Known {
    /// The segment's size and time.
    std::string state;
    std::unordered_map<std::uint64_t, Record> records;
    bool grown = false;
  };
  Known& known(const Digest& segment);

  const StoreDirectory store_;
  std::mutex mutex_;
  std::unordered_map<Digest, Known> segments_;
};

}  // namespace mstore
