#include "sharded/shares.hpp"

#include <algorithm>

#include "arena/budget.hpp"

namespace mstore::sharded {
namespace {

std::vector<Shares::Chunk> cut_into_pieces(std::span<const Sharding> storages) {
  std::vector<Shares::Chunk> chunks;
  for (std::uint32_t storage = 0; storage < storages.size(); ++storage) {
    const Sharding& sharding = storages[storage];
    const std::size_t first = chunks.size();
    for (std::uint64_t index = 0; index < chunk_count(sharding.size); ++index)
      chunks.push_back({storage, {sharding.size, index}});
    for (std::uint32_t holder = 0; holder < sharding.holders.size(); ++holder) {
      const Box box = sharding.box(holder);
      for (std::uint64_t begin = 0, end = 0, size = box.size(); begin < size; begin = end) {
        const std::uint64_t index = box.position(begin) / chunk_size;
        end = box.before(std::min((index + 1) * chunk_size, sharding.size));
        chunks[first + index].pieces.push_back(
            {holder, sharding.holders[holder].rank, begin, static_cast<std::uint32_t>(end - begin)});
      }
    }
  }
  return chunks;
}

class Dealer {
 public:
  Dealer(std::span<Shares::Chunk> chunks, std::uint32_t ranks, std::size_t most_writers)
      : chunks_(chunks), writes_(ranks), held_(ranks), in_stretch_(ranks) {
    // Evenly apart, so that they are on as many hosts as can be.
    const std::size_t count = std::clamp<std::size_t>(most_writers, 1, ranks);
    for (std::size_t i = 0; i < count; ++i) writes_[writers_.emplace_back(i * ranks / count)] = true;
    for (const Shares::Chunk& chunk : chunks) {
      fair_share_ += chunk.shape.length();
      for (const Shares::Piece& piece : chunk.pieces) held_[piece.rank] += piece.length;
    }
    fair_share_ /= count;
  }

  /// Gives out stretches of at least `shortest` chunks, or whole storages.
  void deal(std::size_t shortest) {
    load_.assign(held_.size(), 0);
    coordinator_received_ = 0;
    // One that many ranks hold alike is cut up, so that no rank gets far more than its share.
    const std::size_t longest = std::max<std::size_t>(shortest, fair_share_ / chunk_size / 8);
    for (std::size_t first = 0, end = 0; first < chunks_.size(); first = end) {
      const ChunkShape& shape = chunks_[first].shape;
      const std::size_t storage_end = first + chunk_count(shape.storage_size) - shape.index;
      end = std::min(first + shortest, storage_end);
      const bool is_shared = end < storage_end && chunks_[end].pieces.size() > 1;
      while (end < storage_end && are_held_alike(chunks_[end - 1], chunks_[end]) &&
             (!is_shared || end - first < longest))
        ++end;
      if (storage_end - end < shortest) end = storage_end;
      give(chunks_.subspan(first, end - first));
    }
  }

 private:
  static bool are_held_alike(const Shares::Chunk& a, const Shares::Chunk& b) {
    return std::ranges::equal(a.pieces, b.pieces, {}, &Shares::Piece::rank, &Shares::Piece::rank);
  }

  void give(std::span<Shares::Chunk> stretch) {
    std::uint64_t bytes = 0;
    holders_.clear();
    for (const Shares::Chunk& chunk : stretch) {
      bytes += chunk.shape.length();
      for (const Shares::Piece& piece : chunk.pieces) {
        if (in_stretch_[piece.rank] == 0) holders_.push_back(piece.rank);
        in_stretch_[piece.rank] += piece.length;
      }
    }
    const std::uint32_t owner = choose(bytes);
    if (owner == 0) coordinator_received_ += bytes - in_stretch_[0];
    for (const std::uint32_t rank : holders_) in_stretch_[rank] = 0;
    for (Shares::Chunk& chunk : stretch) chunk.owner = owner;
    load_[owner] += bytes;
  }

  /// Of the writers that have room and hold about as much of it as any, the one with the least to do.
  std::uint32_t choose(std::uint64_t bytes) const {
    // The coordinator has the tables to see to, so at most half of its share comes from others.
    const bool spares_coordinator =
        writers_.size() > 1 && coordinator_received_ + bytes - in_stretch_[0] > fair_share_ / 2;
    std::vector<std::uint32_t> candidates;
    std::uint64_t most = 0;
    for (const std::uint32_t rank : holders_) {
      if (!writes_[rank]) continue;
      if (in_stretch_[rank] == bytes) return rank;
      if (load_[rank] > std::max(held_[rank], fair_share_) || (rank == 0 && spares_coordinator)) continue;
      candidates.push_back(rank);
      most = std::max(most, in_stretch_[rank]);
    }
    std::erase_if(candidates, [&](std::uint32_t rank) { return 4 * in_stretch_[rank] < 3 * most; });
    const std::span<const std::uint32_t> any = std::span(writers_).subspan(spares_coordinator ? 1 : 0);
    return std::ranges::min(candidates.empty() ? any : std::span<const std::uint32_t>(candidates), {},
                            [&](std::uint32_t rank) { return load_[rank]; });
  }

  const std::span<Shares::Chunk> chunks_;
  std::vector<std::uint32_t> writers_;
  std::uint64_t fair_share_ = 0;
  std::uint64_t coordinator_received_ = 0;
  // By rank.
  std::vector<bool> writes_;
  std::vector<std::uint64_t> held_;
  std::vector<std::uint64_t> load_;
  std::vector<std::uint64_t> in_stretch_;
  /// Those that hold part of the current stretch.
  std::vector<std::uint32_t> holders_;
};

}  // namespace

Allowance Allowance::of_store(std::uint64_t bytes, const Environment& environment) {
  // Each of these also ends a run. Beyond them, a writer adds one segment now, and may have added one for a
  // part that is frozen.
  const std::size_t full_segments = bytes / environment.segment_size;
  const std::size_t runs = environment.most_runs - environment.most_runs / 8;
  return {(budget::segments(bytes, environment.segment_size) - full_segments) / 2 - 8,
          runs - std::min(runs, full_segments)};
}

Shares Shares::deal(std::span<const Sharding> storages, std::uint32_t ranks, const Allowance& allowance) {
  Shares shares{cut_into_pieces(storages)};
  Dealer dealer(shares.chunks, ranks, allowance.writers);
  for (std::size_t shortest = 1;; shortest += divide_up(shortest, 2)) {
    dealer.deal(shortest);
    if (shares.run_breaks() <= allowance.run_breaks) return shares;
  }
}

std::size_t Shares::run_breaks() const {
  std::size_t breaks = 0;
  for (std::size_t i = 0; i < chunks.size(); ++i)
    breaks += chunks[i].shape.index > 0 && chunks[i].owner != chunks[i - 1].owner ? 1 : 0;
  return breaks;
}

}  // namespace mstore::sharded
