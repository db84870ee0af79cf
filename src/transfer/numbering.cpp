#include "transfer/numbering.hpp"

#include <algorithm>

namespace mstore {

CopyNumbering::CopyNumbering(std::span<const Commit> source, std::span<const Commit> destination,
                             Numbers numbers)
    : source_(source), numbers_(numbers) {
  rank_source();
  for (const Commit& commit : destination) {
    shared_rank_ = std::max(shared_rank_, rank(commit));
    if (ranks_.contains(identity(commit)) || (&commit == &destination.back() && may_have_been_pruned(commit)))
      shared_time_ = std::max(shared_time_, commit.created);
  }
}

/// A version ranks by its number, unless an earlier copy put it out of place: between a newest version and
/// the repeat of that. It then goes before the first version that was created after it.
void CopyNumbering::rank_source() {
  std::map<Identity, std::uint64_t> last_numbers;
  for (const Commit& commit : source_) last_numbers[identity(commit)] = commit.number;
  // Numbers of versions in place, by the latest time up to each.
  std::map<std::int64_t, std::uint64_t> milestones;
  for (std::uint64_t repeat = 0; const Commit& commit : source_) {
    if (commit.number < repeat) {
      const auto later = milestones.upper_bound(commit.created);
      ranks_.try_emplace(identity(commit), later != milestones.end() ? later->second : repeat,
                         commit.created);
      continue;
    }
    repeat = last_numbers[identity(commit)];
    ranks_[identity(commit)] = {repeat, INT64_MAX};
    if (milestones.empty() || milestones.rbegin()->first < commit.created)
      milestones[commit.created] = repeat;
  }
  ranks_[identity(source_.back())] = {source_.back().number, INT64_MAX};
}

/// Whether it was created where the source's numbers have a gap.
bool CopyNumbering::may_have_been_pruned(const Commit& commit) const {
  return std::ranges::adjacent_find(source_, [&](const Commit& before, const Commit& after) {
           return after.number > before.number + 1 && before.created < commit.created &&
                  commit.created < after.created;
         }) != source_.end();
}

bool CopyNumbering::stands_in_source(const Commit& commit) const {
  const auto found = std::ranges::lower_bound(source_, commit.number, {}, &Commit::number);
  return found != source_.end() && found->number == commit.number && identity(*found) == identity(commit);
}

CopyNumbering::Rank CopyNumbering::rank(const Commit& commit) const {
  const auto found = ranks_.find(identity(commit));
  return found != ranks_.end() ? found->second : Rank();
}

bool CopyNumbering::is_older(const Commit& commit) const {
  // Pruning can hide that a version is out of place, so the clock has a say too. But clocks differ, and the
  // source's newest is never older.
  return identity(commit) != identity(source_.back()) &&
         (rank(commit) < shared_rank_ || commit.created < shared_time_);
}

CopyNumbering::Outcome CopyNumbering::enter(History& destination, std::span<const Commit> arrivals) const {
  std::map<Identity, Commit> held;
  std::uint64_t last_common_number = 0;
  // Another copy may have brought later versions since this one began.
  Rank latest;
  for (const Commit& commit : destination.commits()) {
    held.try_emplace(identity(commit), commit);
    latest = std::max(latest, rank(commit));
    if (stands_in_source(commit)) last_common_number = commit.number;
  }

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
      const bool older = destination.size() > 0 && (is_older(arrival) || rank(arrival) < latest);
      if (older && arrival.number < last_common_number && !destination.numbered(arrival.number)) {
        commit = destination.insert(arrival);
      } else {
        if (!older) restore_newest();
        if (!older && numbers_ == Numbers::own) destination.reserve_numbers(arrival.number - 1);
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

std::vector<Commit> with_later_commits(History& found, History& now) {
  std::vector<Commit> all = found.commits();
  for (std::size_t later = now.size(); later > 0 && now.at(later - 1).number > found.counter(); --later)
    all.push_back(now.at(later - 1));
  std::ranges::sort(all, {}, &Commit::number);
  return all;
}

}  // namespace mstore
