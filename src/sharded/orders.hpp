#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "model/catalog.hpp"
#include "sharded/plan.hpp"

namespace mstore::sharded {

/// What one rank sends, receives and stores, round by round. In a round it first exchanges one message with
/// each peer that it has to do with, and then stores chunks.
struct Orders {
  /// The most that a rank receives in a round, and sends at once.
  static constexpr std::uint64_t most_in_transit = 16 << 20;
  /// Every rank takes a round's messages in this order, so no two wait for each other. It wraps around.
  static std::uint32_t turn(std::uint32_t sender, std::uint32_t receiver) { return receiver - sender; }

  struct Round {
    std::uint32_t sends = 0;
    std::uint32_t chunks = 0;
  };
  /// Those of a round for one peer follow each other, and are its message.
  struct Send {
    std::uint32_t peer;
    const TensorView* tensor;
    std::uint64_t offset;
    std::uint64_t length;
  };
  struct Chunk {
    ChunkShape shape;
    const Sharding* sharding;
    DType dtype;
  };

  std::uint64_t bytes_to_store() const;

  std::vector<Round> rounds;
  std::vector<Send> sends;
  std::vector<Chunk> chunks;
  /// For each piece of those chunks that this rank holds itself. Any other is the next bytes of a peer's
  /// message.
  std::vector<const TensorView*> own_pieces;
  /// The catalog's number for each chunk.
  std::vector<std::uint32_t> numbers;
};

/// Gives this rank's shard with such a box.
using ShardFinder = std::function<const TensorView*(const Plan::Storage&, DimsView box)>;

/// Each rank draws up its own, and they fit together. They point into `plan`. A share's chunks are stored one
/// after another, so that they make a run.
Orders draw_up_orders(const Plan& plan, std::uint32_t rank, std::uint32_t ranks, const ShardFinder& find);

}  // namespace mstore::sharded
