#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/catalog.hpp"
#include "os/context.hpp"
#include "sharded/box.hpp"

namespace mstore::sharded {

/// Who holds which part of one storage.
struct Sharding {
  struct Holder {
    std::uint32_t rank;
    /// Among that rank's tensors.
    std::uint32_t tensor;
  };

  /// None is empty, and together they are the whole.
  void add(Holder holder, DimsView box_numbers) {
    holders.push_back(holder);
    boxes.insert(boxes.end(), box_numbers.begin(), box_numbers.end());
  }
  DimsView numbers(std::size_t holder) const {
    return DimsView(boxes).subspan(holder * (boxes.size() / holders.size()), boxes.size() / holders.size());
  }
  Box box(std::size_t holder) const { return Box(numbers(holder)); }

  DType dtype = DType::uint8;
  std::uint64_t size = 0;
  std::vector<Holder> holders;
  Dims boxes;
};

/// How far a target lets a model's chunks be scattered.
struct Allowance {
  /// Those of a store, for a model of this size, with room left for what it shares with earlier versions.
  static Allowance of_store(std::uint64_t bytes, const Environment& environment);

  std::size_t writers = SIZE_MAX;
  /// Neighbouring chunks of a storage that different ranks store.
  std::size_t run_breaks = SIZE_MAX;
};

/// Which rank stores each chunk of the whole tensors. A chunk stays with the rank that holds it, and one that
/// spans ranks goes to one of those. Past the allowance, short runs are joined and fewer ranks write.
struct Shares {
  /// What one shard has of one chunk.
  struct Piece {
    /// In the storage's sharding.
    std::uint32_t holder;
    std::uint32_t rank;
    /// In the shard.
    std::uint64_t offset;
    std::uint32_t length;
  };
  struct Chunk {
    std::uint32_t storage = 0;
    ChunkShape shape;
    std::vector<Piece> pieces;
    std::uint32_t owner = 0;
  };

  static Shares deal(std::span<const Sharding> storages, std::uint32_t ranks, const Allowance& allowance);

  std::size_t run_breaks() const;

  /// In the catalog's order.
  std::vector<Chunk> chunks;
};

}  // namespace mstore::sharded
