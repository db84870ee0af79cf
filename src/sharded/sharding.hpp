#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sharded/box.hpp"
#include "sharded/wire.hpp"

namespace mstore::sharded {

/// Who holds which part of a storage, and so of each of its chunks. Storages that are sharded alike share
/// one.
class Sharding {
 public:
  /// What one shard has of one chunk.
  struct Piece {
    std::uint32_t shard;
    std::uint32_t rank;
    /// In the shard.
    std::uint64_t offset;
    std::uint32_t length;
  };

  /// Each shard's rank, and its box's numbers. None is empty, and together they are the whole.
  Sharding(std::vector<std::uint32_t> ranks, Dims boxes);

  void encode(WireWriter& out) const;
  static Sharding decode(WireReader& in);

  std::uint64_t size() const { return size_; }
  DimsView numbers(std::size_t shard) const;
  Box box(std::size_t shard) const { return Box(numbers(shard)); }

  std::size_t chunks() const { return pieces_.size(); }
  /// In the order of their ranks.
  std::span<const Piece> pieces(std::size_t chunk) const { return pieces_[chunk]; }
  std::span<const Piece> pieces(std::size_t chunk, std::uint32_t rank) const;
  std::uint64_t bytes_held(std::size_t chunk, std::uint32_t rank) const;

 private:
  std::vector<std::uint32_t> ranks_;
  Dims boxes_;
  std::uint64_t size_;
  std::vector<std::vector<Piece>> pieces_;
};

}  // namespace mstore::sharded
