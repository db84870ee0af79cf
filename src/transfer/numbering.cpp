#include "transfer/numbering.hpp"

#include <algorithm>

namespace mstore {

CopyNumbering::CopyNumbering(std::span<const Commit> source) {
  for (const Commit& commit : source) {
    ranks_[identity(commit)] = commit.number;
    by_number_[commit.number] = identity(commit);
  }
}

std::uint64_t CopyNumbering::rank(const Commit& commit) const {
  const auto found = ranks_.find(identity(commit));
  return found != ranks_.end() ? found->second : 0;
}

std::uint64_t CopyNumbering::newest_shared(History& destination) const {
  std::uint64_t newest = 0;
  for (const Commit& commit : destination.commits()) newest = std::max(newest, rank(commit));
  return newest;
}

CopyNumbering::Outcome CopyNumbering::enter(History& destination, std::span<const Commit> arrivals) const {
  std::map<Identity, Commit> held;
  std::uint64_t last_common_number = 0;
  for (const Commit& commit : destination.commits()) {
    held.try_emplace(identity(commit), commit);
    const auto same = by_number_.find(commit.number);
    if (same != by_number_.end() && same->second == identity(commit)) last_common_number = commit.number;
  }
  const std::uint64_t shared = newest_shared(destination);

  Outcome outcome;
  // The newest, while older versions stand above it.
  std::optional<Commit> displaced;
  const auto restore_newest = [&] {
    if (displaced) destination.append(displaced->id, displaced->created, 0);
    displaced.reset();
  };
  for (const Commit& arrival : arrivals) {
    const auto [known, fresh] = held.try_emplace(identity(arrival));
    Commit& commit = known->second;
    if (fresh) {
      const bool older = rank(arrival) < shared;
      if (older && arrival.number < last_common_number && !destination.numbered(arrival.number)) {
        commit = destination.insert(arrival);
      } else {
        if (!older) restore_newest();
        if (older && !displaced) displaced = destination.commits().back();
        commit = destination.append(arrival.id, arrival.created, arrival.bytes_added);
      }
      outcome.added.push_back(commit);
    }
    outcome.commits.push_back(commit);
  }
  restore_newest();
  return outcome;
}

}  // namespace mstore
