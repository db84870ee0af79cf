#pragma once

#include <cstdint>
#include <vector>

#include "sharded/shares.hpp"
#include "sharded/wire.hpp"

namespace mstore::sharded {

/// What one rank sends, receives and stores, round by round. In a round it first exchanges one message with
/// each peer that it has to do with, and then stores chunks.
struct Orders {
  /// The most that a rank sends in a round, and the most that it receives.
  static constexpr std::uint64_t most_in_transit = 16 << 20;
  static constexpr std::uint32_t no_box = UINT32_MAX;

  struct Round {
    std::uint32_t sends = 0;
    std::uint32_t chunks = 0;
  };
  /// Those of a round for one peer follow each other, and are its message.
  struct Send {
    std::uint32_t peer;
    std::uint32_t tensor;
    std::uint64_t offset;
    std::uint64_t length;
  };
  struct Chunk {
    ChunkShape shape;
    std::uint32_t pieces;
    std::uint32_t dtype;
  };
  /// Part of a chunk: from one of this rank's tensors, or the next bytes of a peer's message.
  struct Piece {
    std::uint32_t rank;
    std::uint32_t tensor;
    std::uint64_t offset;
    std::uint32_t length;
    /// Where it begins in the chunk. It goes on without a gap, unless it has a box.
    std::uint32_t start;
    /// A range of `boxes`.
    std::uint32_t box;
    std::uint32_t box_length;
  };

  void encode(WireWriter& out) const;
  static Orders decode(WireReader& in);
  std::uint64_t bytes_to_store() const;

  std::vector<Round> rounds;
  std::vector<Send> sends;
  std::vector<Chunk> chunks;
  std::vector<Piece> pieces;
  Dims boxes;
  /// The catalog's number for each chunk.
  std::vector<std::uint32_t> numbers;
};

/// For each rank. Each stores a run's chunks one after another, so that they stay a run.
std::vector<Orders> draw_up_orders(std::span<const Sharding> storages, const Shares& shares,
                                   std::uint32_t ranks);

}  // namespace mstore::sharded
