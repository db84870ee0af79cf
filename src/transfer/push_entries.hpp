#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "arena/manifest.hpp"
#include "mstore/store.hpp"
#include "remote/history.hpp"
#include "transfer/requests.hpp"

// What a push does to a remote's history.
namespace mstore {

/// What the push took to be in the remote may have gone, so that it must look again.
struct StockOutdated {};

struct NameToPush {
  /// The store's, as the push found it.
  History history;
  NameRequests requests;
  /// One for each of the commits.
  std::vector<VersionTally> tallies;
  /// `expect` is about the version that holds this tag; with none, about the newest.
  std::string expected_tag;
  std::optional<std::map<std::string, std::uint64_t>> remote_tags_before;
};

/// A version whose chunks have been sent.
struct Prepared {
  /// Among the name's commits.
  std::size_t position = 0;
  /// Empty if the remote had the version already.
  std::optional<Manifest> manifest;
  std::vector<Sha256> hashes;
  remote::ModelRecord record;
};

/// Passes too if this very push has been made already.
void require_expected(History& remote, const NameToPush& name, const Expect& expect);

/// `now` is the store's history again. `copies` has, for each of the name's commits, the one that stands for
/// it in the remote; those of the batch are set. Returns the ids of the versions that are new there.
std::vector<Digest> enter_versions(remote::RemoteHistory& remote, NameToPush& name, History& now,
                                   std::span<const Prepared> batch, std::vector<Commit>& copies);

/// Returns those that moved, as `NAME:TAG`.
std::vector<std::string> move_tags(History& remote, const NameToPush& name, const History& now,
                                   std::span<const Commit> copies);

}  // namespace mstore
