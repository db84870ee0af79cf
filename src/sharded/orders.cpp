#include "sharded/orders.hpp"

#include <algorithm>
#include <map>

#include "sharded/shares.hpp"

namespace mstore::sharded {
namespace {

/// Peers wait while a rank stores, so it soon comes back to them.
constexpr std::uint64_t most_stored_in_a_round = 64 << 20;

/// Goes through every writer's rounds, and notes what they mean for one rank.
class Scheduler {
 public:
  Scheduler(const Plan& plan, std::uint32_t rank, std::uint32_t ranks, const ShardFinder& find)
      : plan_(plan), rank_(rank), find_(find) {
    for (std::size_t storage = 0, count = 0; storage < plan.storages.size(); ++storage) {
      first_numbers_.push_back(static_cast<std::uint32_t>(count));
      count += plan.sharding_of(storage).chunks();
    }
    const std::vector<Share> shares = deal_shares(plan, ranks);
    for (auto share = shares.rbegin(); share != shares.rend(); ++share) {
      Share rest = *share;
      while (rest.first < rest.end && next_from_peers(rest) == 0) ++rest.first;
      Writer& writer = writers_[share->owner];
      (rest.first < rest.end ? writer.joint_shares : writer.lone_shares).push_back(*share);
    }
  }

  Orders run() {
    while (!writers_.empty()) {
      std::uint64_t longest = 0;
      for (auto& [rank, writer] : writers_) {
        fill_round(writer);
        longest = std::max(longest, writer.stored);
      }
      for (auto& [rank, writer] : writers_) top_up(writer, longest);
      close_round();
      std::erase_if(writers_, [](const auto& entry) { return entry.second.is_done(); });
    }
    return std::move(orders_);
  }

 private:
  struct Writer {
    bool is_between_shares() const { return current.first == current.end; }
    bool is_done() const { return is_between_shares() && joint_shares.empty() && lone_shares.empty(); }

    /// What is left of the share that it has begun.
    Share current;
    /// Those that it has yet to begin, last first. What needs no other rank is left until nobody has to wait.
    std::vector<Share> joint_shares;
    std::vector<Share> lone_shares;
    /// In this round.
    std::uint64_t stored = 0;
  };

  std::uint64_t bytes_in(const Share& share) const {
    return std::min(share.end * chunk_size, plan_.sharding_of(share.storage).size()) -
           share.first * chunk_size;
  }

  /// What the owner lacks of the share's first chunk.
  std::uint64_t next_from_peers(const Share& share) const {
    const Sharding& sharding = plan_.sharding_of(share.storage);
    return chunk_length(sharding.size(), share.first) - sharding.bytes_held(share.first, share.owner);
  }

  void fill_round(Writer& writer) {
    writer.stored = 0;
    for (std::uint64_t received = 0; writer.stored < most_stored_in_a_round && !writer.is_done();) {
      std::vector<Share>& waiting = writer.joint_shares.empty() ? writer.lone_shares : writer.joint_shares;
      received += next_from_peers(writer.is_between_shares() ? waiting.back() : writer.current);
      if (received > Orders::most_in_transit) return;
      if (writer.is_between_shares()) begin_next(writer, waiting);
      schedule_next(writer);
    }
  }

  /// A rank that could receive no more would sit idle until the busiest has stored its `bytes`.
  void top_up(Writer& writer, std::uint64_t bytes) {
    while (writer.is_between_shares() && !writer.lone_shares.empty() &&
           writer.stored + bytes_in(writer.lone_shares.back()) <= bytes) {
      begin_next(writer, writer.lone_shares);
      while (!writer.is_between_shares()) schedule_next(writer);
    }
  }

  static void begin_next(Writer& writer, std::vector<Share>& waiting) {
    writer.current = waiting.back();
    waiting.pop_back();
  }

  void schedule_next(Writer& writer) {
    const Share share = writer.current;
    ++writer.current.first;
    const Plan::Storage& storage = plan_.storages[share.storage];
    const Sharding& sharding = plan_.shardings[storage.sharding];
    const ChunkShape shape{sharding.size(), share.first};
    writer.stored += shape.length();
    for (const Sharding::Piece& piece : sharding.pieces(share.first, rank_)) {
      const TensorView* tensor = find_(storage, sharding.numbers(piece.shard));
      if (share.owner == rank_) {
        orders_.own_pieces.push_back(tensor);
      } else {
        orders_.sends.push_back({share.owner, tensor, piece.offset, piece.length});
        ++round_.sends;
      }
    }
    if (share.owner != rank_) return;
    orders_.chunks.push_back({shape, &sharding, storage.dtype});
    orders_.numbers.push_back(first_numbers_[share.storage] + share.first);
    ++round_.chunks;
    receives_ |= next_from_peers(share) > 0;
  }

  void close_round() {
    std::ranges::stable_sort(std::span(orders_.sends).last(round_.sends), {},
                             [&](const Orders::Send& send) { return Orders::turn(rank_, send.peer); });
    // With no message to wait for, it may as well be part of the last.
    if (orders_.rounds.empty() || round_.sends > 0 || receives_) orders_.rounds.push_back({round_.sends, 0});
    orders_.rounds.back().chunks += round_.chunks;
    round_ = {};
    receives_ = false;
  }

  const Plan& plan_;
  const std::uint32_t rank_;
  const ShardFinder& find_;
  /// By storage, the catalog's number for its first chunk.
  std::vector<std::uint32_t> first_numbers_;
  /// By rank, those that have chunks left.
  std::map<std::uint32_t, Writer> writers_;

  Orders orders_;
  Orders::Round round_;
  bool receives_ = false;
};

}  // namespace

std::uint64_t Orders::bytes_to_store() const {
  std::uint64_t bytes = 0;
  for (const Chunk& chunk : chunks) bytes += chunk.shape.length();
  return bytes;
}

Orders draw_up_orders(const Plan& plan, std::uint32_t rank, std::uint32_t ranks, const ShardFinder& find) {
  return Scheduler(plan, rank, ranks, find).run();
}

}  // namespace mstore::sharded
