#pragma once

#include <map>
#include <span>
#include <vector>

#include "store/history.hpp"

namespace mstore {

/// Gives the versions that one `copy` or `push` brings their numbers in the destination's history, so that
/// the name's newest never goes back in time. A version is known across stores by its id and creation time.
class CopyNumbering {
 public:
  /// What a newer version gets: always the next number, or its own if that is above the counter.
  enum class Numbers : std::uint8_t { next, own };

  /// The whole histories, as the call found them. `source` must outlive it, and not be empty.
  CopyNumbering(std::span<const Commit> source, std::span<const Commit> destination,
                Numbers numbers = Numbers::next);

  /// Orders the source's versions, oldest first.
  using Rank = std::pair<std::uint64_t, std::int64_t>;
  Rank rank(const Commit& commit) const;
  /// Whether the destination had a later version of the source's than this one.
  bool is_older(const Commit& commit) const;

  struct Outcome {
    /// For each arrival, the commit that stands for it.
    std::vector<Commit> commits;
    std::vector<Commit> added;
  };
  /// Enters commits of the source, in the order of their ranks, each with the `bytes_added` that it is to
  /// have.
  Outcome enter(History& destination, std::span<const Commit> arrivals) const;

 private:
  using Identity = std::pair<Digest, std::int64_t>;
  static Identity identity(const Commit& commit) { return {commit.id, commit.created}; }

  void rank_source();
  bool may_have_been_pruned(const Commit& commit) const;
  bool stands_in_source(const Commit& commit) const;

  std::span<const Commit> source_;
  Numbers numbers_;
  std::map<Identity, Rank> ranks_;
  /// The latest that the destination had of the source's versions, by place and by the clock.
  Rank shared_rank_;
  std::int64_t shared_time_ = INT64_MIN;
};

/// The commits of a history as a call found it, and those that it has gained since. Another transfer may have
/// carried one of these ahead, and the call's versions are then older than that.
std::vector<Commit> with_later_commits(History& found, History& now);

}  // namespace mstore
