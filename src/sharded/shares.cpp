#include "sharded/shares.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "model/catalog.hpp"

namespace mstore::sharded {
namespace {

/// A rank that holds less than one part in this many has no claim on a stretch: it would save little.
constexpr std::uint64_t most_claimants = 16;

/// Chunks of a sharding that go to one rank together.
struct Stretch {
  struct Claim {
    std::uint32_t rank;
    std::uint64_t bytes;
  };

  std::uint32_t first = 0;
  std::uint32_t end = 0;
  std::uint64_t bytes = 0;
  std::uint64_t held_by_coordinator = 0;
  std::vector<Claim> claims;
};

class Dealer {
 public:
  Dealer(const Plan& plan, std::uint32_t ranks) : plan_(plan), writes_(ranks), held_(ranks) {
    // Evenly apart, so that they are on as many hosts as can be.
    const std::size_t count = std::clamp<std::size_t>(plan.allowance.writers, 1, ranks);
    for (std::size_t i = 0; i < count; ++i) writes_[i * ranks / count] = true;
    fair_share_ = plan.bytes() / count;
    std::vector<std::uint64_t> uses(plan.shardings.size());
    for (const Plan::Storage& storage : plan.storages) ++uses[storage.sharding];
    for (std::size_t i = 0; i < uses.size(); ++i) {
      for (std::size_t chunk = 0; chunk < plan.shardings[i].chunks(); ++chunk) {
        for (const Sharding::Piece& piece : plan.shardings[i].pieces(chunk))
          held_[piece.rank] += uses[i] * piece.length;
      }
    }
  }

  /// Gives out stretches of at least `shortest` chunks, or whole storages.
  std::vector<Share> deal(std::size_t shortest) {
    load_.assign(held_.size(), 0);
    by_load_.clear();
    for (std::uint32_t rank = 0; rank < writes_.size(); ++rank) {
      if (writes_[rank]) by_load_.emplace(0, rank);
    }
    coordinator_received_ = 0;
    std::vector<std::vector<Stretch>> stretches;
    for (const Sharding& sharding : plan_.shardings) stretches.push_back(cut(sharding, shortest));

    std::vector<Share> shares;
    for (std::uint32_t storage = 0; storage < plan_.storages.size(); ++storage) {
      for (const Stretch& stretch : stretches[plan_.storages[storage].sharding]) {
        const std::uint32_t owner = give(stretch);
        if (stretch.first == 0 || shares.back().owner != owner)
          shares.push_back({storage, stretch.first, 0, owner});
        shares.back().end = stretch.end;
      }
    }
    return shares;
  }

 private:
  std::vector<Stretch> cut(const Sharding& sharding, std::size_t shortest) const {
    const auto is_held_like_the_last = [&](std::size_t chunk) {
      return std::ranges::equal(sharding.pieces(chunk - 1), sharding.pieces(chunk), {},
                                &Sharding::Piece::rank, &Sharding::Piece::rank);
    };
    // One that many ranks hold alike is cut up, so that no rank gets far more than its share.
    const std::size_t longest = std::max<std::size_t>(shortest, fair_share_ / chunk_size / 8);
    std::vector<Stretch> stretches;
    for (std::size_t first = 0, end = 0, count = sharding.chunks(); first < count; first = end) {
      end = std::min(first + shortest, count);
      const bool is_shared = end < count && sharding.pieces(end).size() > 1;
      while (end < count && is_held_like_the_last(end) && (!is_shared || end - first < longest)) ++end;
      if (count - end < shortest) end = count;
      stretches.push_back(measure(sharding, first, end));
    }
    return stretches;
  }

  Stretch measure(const Sharding& sharding, std::size_t first, std::size_t end) const {
    Stretch stretch{static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(end)};
    std::map<std::uint32_t, std::uint64_t> by_rank;
    for (std::size_t chunk = first; chunk < end; ++chunk) {
      for (const Sharding::Piece& piece : sharding.pieces(chunk)) {
        stretch.bytes += piece.length;
        by_rank[piece.rank] += piece.length;
      }
    }
    stretch.held_by_coordinator = by_rank[0];
    for (const auto& [rank, bytes] : by_rank) {
      if (writes_[rank] && bytes * most_claimants >= stretch.bytes) stretch.claims.push_back({rank, bytes});
    }
    return stretch;
  }

  std::uint32_t give(const Stretch& stretch) {
    const std::uint32_t owner = choose(stretch);
    if (owner == 0) coordinator_received_ += stretch.bytes - stretch.held_by_coordinator;
    auto writer = by_load_.extract({load_[owner], owner});
    writer.value().first = load_[owner] += stretch.bytes;
    by_load_.insert(std::move(writer));
    return owner;
  }

  /// Of the writers that have room and hold about as much of it as any, the one with the least to do.
  std::uint32_t choose(const Stretch& stretch) const {
    if (!stretch.claims.empty() && stretch.claims[0].bytes == stretch.bytes) return stretch.claims[0].rank;
    // The coordinator has the commit to see to, so at most half of its share comes from others.
    const bool spares_coordinator =
        by_load_.size() > 1 &&
        coordinator_received_ + stretch.bytes - stretch.held_by_coordinator > fair_share_ / 2;
    std::vector<Stretch::Claim> claims = stretch.claims;
    std::erase_if(claims, [&](const Stretch::Claim& claim) {
      return load_[claim.rank] > std::max(held_[claim.rank], fair_share_) ||
             (claim.rank == 0 && spares_coordinator);
    });
    if (claims.empty()) {
      const auto idlest = by_load_.begin();
      return idlest->second == 0 && spares_coordinator ? std::next(idlest)->second : idlest->second;
    }
    const std::uint64_t most = std::ranges::max(claims, {}, &Stretch::Claim::bytes).bytes;
    std::erase_if(claims, [&](const Stretch::Claim& claim) { return 4 * claim.bytes < 3 * most; });
    return std::ranges::min(claims, {}, [&](const Stretch::Claim& claim) { return load_[claim.rank]; }).rank;
  }

  const Plan& plan_;
  std::uint64_t fair_share_ = 0;
  std::uint64_t coordinator_received_ = 0;
  // By rank.
  std::vector<bool> writes_;
  std::vector<std::uint64_t> held_;
  std::vector<std::uint64_t> load_;
  /// Each writer's load and rank.
  std::set<std::pair<std::uint64_t, std::uint32_t>> by_load_;
};

}  // namespace

std::vector<Share> deal_shares(const Plan& plan, std::uint32_t ranks) {
  Dealer dealer(plan, ranks);
  for (std::size_t shortest = 1;; shortest += divide_up(shortest, 2)) {
    std::vector<Share> shares = dealer.deal(shortest);
    const auto breaks = std::ranges::count_if(shares, [](const Share& share) { return share.first > 0; });
    if (static_cast<std::size_t>(breaks) <= plan.allowance.run_breaks) return shares;
  }
}

}  // namespace mstore::sharded
