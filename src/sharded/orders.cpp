#include "sharded/orders.hpp"

#include <algorithm>
#include <deque>
#include <map>

namespace mstore::sharded {
namespace {

/// Peers wait while a rank stores, so it soon comes back to them.
constexpr std::uint64_t most_stored_in_a_round = 64 << 20;

class Scheduler {
 public:
  Scheduler(std::span<const Sharding> storages, const Shares& shares, std::uint32_t ranks)
      : storages_(storages), chunks_(shares.chunks), orders_(ranks), ranks_(ranks) {
    for (std::uint32_t first = 0, end = 0; first < chunks_.size(); first = end) {
      std::uint64_t bytes = 0;
      bool needs_peers = false;
      for (end = first; end < chunks_.size() && chunks_[end].storage == chunks_[first].storage &&
                        chunks_[end].owner == chunks_[first].owner;
           ++end) {
        bytes += chunks_[end].shape.length();
        needs_peers |= bytes_from_peers(chunks_[end]) > 0;
      }
      Rank& rank = ranks_[chunks_[first].owner];
      (needs_peers ? rank.joint_runs : rank.lone_runs).push_back({first, end, bytes});
    }
  }

  std::vector<Orders> run() {
    for (std::size_t round = 0; scheduled_ < chunks_.size(); ++round) {
      // Each in turn has the first claim on the senders.
      for (std::size_t i = 0; i < ranks_.size(); ++i) fill_round((round + i) % ranks_.size());
      const std::uint64_t longest = std::ranges::max_element(ranks_, {}, &Rank::stored)->stored;
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        top_up(ranks_[rank], longest);
        close_round(rank);
      }
    }
    return std::move(orders_);
  }

 private:
  /// Chunks of one storage that follow each other, and that one rank stores.
  struct Run {
    std::uint32_t first;
    std::uint32_t end;
    std::uint64_t bytes;
  };

  struct Rank {
    /// What is left of the run that it has begun.
    Run current{};
    /// Those that it has yet to begin. What needs no other rank comes last, when nobody has to wait for it.
    std::deque<Run> joint_runs;
    std::deque<Run> lone_runs;

    Orders::Round round;
    std::uint64_t stored = 0;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
    /// Where its orders have the box of each storage and holder.
    std::map<std::pair<std::uint32_t, std::uint32_t>, std::uint32_t> boxes;
  };

  static std::uint64_t bytes_from_peers(const Shares::Chunk& chunk) {
    std::uint64_t bytes = 0;
    for (const Shares::Piece& piece : chunk.pieces) bytes += piece.rank != chunk.owner ? piece.length : 0;
    return bytes;
  }

  void fill_round(std::size_t owner) {
    Rank& rank = ranks_[owner];
    while (rank.stored < most_stored_in_a_round) {
      const bool is_between_runs = rank.current.first == rank.current.end;
      std::deque<Run>& next = rank.joint_runs.empty() ? rank.lone_runs : rank.joint_runs;
      if (is_between_runs && next.empty()) return;
      const Shares::Chunk& chunk = chunks_[is_between_runs ? next.front().first : rank.current.first];
      const std::uint64_t incoming = bytes_from_peers(chunk);
      const auto is_busy = [&](const Shares::Piece& piece) {
        return piece.rank != owner && ranks_[piece.rank].sent + incoming > Orders::most_in_transit;
      };
      if (rank.received + incoming > Orders::most_in_transit || std::ranges::any_of(chunk.pieces, is_busy))
        return;
      if (is_between_runs) {
        rank.current = next.front();
        next.pop_front();
      }
      rank.received += incoming;
      schedule(rank.current.first++);
    }
  }

  /// A rank that could receive no more would sit idle until the busiest has stored its `bytes`.
  void top_up(Rank& rank, std::uint64_t bytes) {
    if (rank.current.first < rank.current.end) return;
    for (; !rank.lone_runs.empty() && rank.stored + rank.lone_runs.front().bytes <= bytes;
         rank.lone_runs.pop_front()) {
      const Run& run = rank.lone_runs.front();
      for (std::uint32_t number = run.first; number < run.end; ++number) schedule(number);
    }
  }

  void schedule(std::uint32_t number) {
    const Shares::Chunk& chunk = chunks_[number];
    orders_[chunk.owner].numbers.push_back(number);
    ranks_[chunk.owner].stored += chunk.shape.length();
    const Sharding& sharding = storages_[chunk.storage];
    orders_[chunk.owner].chunks.push_back({chunk.shape, static_cast<std::uint32_t>(chunk.pieces.size()),
                                           static_cast<std::uint32_t>(sharding.dtype)});
    ++ranks_[chunk.owner].round.chunks;
    ++scheduled_;
    for (const Shares::Piece& piece : chunk.pieces) {
      const std::uint32_t tensor = sharding.holders[piece.holder].tensor;
      const Box box = sharding.box(piece.holder);
      const std::uint64_t start = box.position(piece.offset);
      const bool has_gaps = box.position(piece.offset + piece.length - 1) - start >= piece.length;
      orders_[chunk.owner].pieces.push_back(
          {piece.rank, tensor, piece.offset, piece.length, static_cast<std::uint32_t>(start % chunk_size),
           has_gaps ? box_for(chunk, piece.holder) : Orders::no_box,
           static_cast<std::uint32_t>(sharding.numbers(piece.holder).size())});
      if (piece.rank == chunk.owner) continue;
      orders_[piece.rank].sends.push_back({chunk.owner, tensor, piece.offset, piece.length});
      ++ranks_[piece.rank].round.sends;
      ranks_[piece.rank].sent += piece.length;
    }
  }

  std::uint32_t box_for(const Shares::Chunk& chunk, std::uint32_t holder) {
    Dims& boxes = orders_[chunk.owner].boxes;
    const auto [known, fresh] = ranks_[chunk.owner].boxes.try_emplace({chunk.storage, holder}, boxes.size());
    const DimsView numbers = storages_[chunk.storage].numbers(holder);
    if (fresh) boxes.insert(boxes.end(), numbers.begin(), numbers.end());
    return known->second;
  }

  void close_round(std::size_t number) {
    Rank& rank = ranks_[number];
    std::vector<Orders::Round>& rounds = orders_[number].rounds;
    // With no message to wait for, it may as well be part of the last.
    if (rounds.empty() || rank.sent + rank.received > 0) rounds.push_back({rank.round.sends, 0});
    rounds.back().chunks += rank.round.chunks;
    rank.round = {};
    rank.stored = rank.sent = rank.received = 0;
  }

  const std::span<const Sharding> storages_;
  const std::vector<Shares::Chunk>& chunks_;
  std::vector<Orders> orders_;
  std::vector<Rank> ranks_;
  std::size_t scheduled_ = 0;
};

}  // namespace

void Orders::encode(WireWriter& out) const {
  out.put_list(rounds);
  out.put_list(sends);
  out.put_list(chunks);
  out.put_list(pieces);
  out.put_list(boxes);
  out.put_list(numbers);
}

Orders Orders::decode(WireReader& in) {
  return {in.get_list<Round>(), in.get_list<Send>(),         in.get_list<Chunk>(),
          in.get_list<Piece>(), in.get_list<std::int64_t>(), in.get_list<std::uint32_t>()};
}

std::uint64_t Orders::bytes_to_store() const {
  std::uint64_t bytes = 0;
  for (const Chunk& chunk : chunks) bytes += chunk.shape.length();
  return bytes;
}

std::vector<Orders> draw_up_orders(std::span<const Sharding> storages, const Shares& shares,
                                   std::uint32_t ranks) {
  return Scheduler(storages, shares, ranks).run();
}

}  // namespace mstore::sharded
