#pragma once

#include <map>
#include <span>
#include <vector>

#include "store/history.hpp"

namespace mstore {

/// Gives the versions that `copy` brings their numbers in the destination's history, so that the name's
/// newest never goes back in time. A version is known across stores by its id and creation time.
class CopyNumbering {
 public:
  /// `source` is the whole history that the versions come from.
  explicit CopyNumbering(std::span<const Commit> source);

  /// Orders the source's versions; 0 for any other. One that is there twice counts where it stands last.
  std::uint64_t rank(const Commit& commit) const;
  /// The highest rank that `destination` holds too.
  std::uint64_t newest_shared(History& destination) const;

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

  std::map<Identity, std::uint64_t> ranks_;
  std::map<std::uint64_t, Identity> by_number_;
};

}  // namespace mstore
