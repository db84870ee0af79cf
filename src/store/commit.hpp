#pragma once

#include <optional>
#include <span>
#include <string>

#include "arena/placement.hpp"
#include "store/history.hpp"
#include "store/locks.hpp"

// The two steps by which ingested chunks become a version. Each is durable before the next begins.
namespace mstore {

/// Where the store has this model's chunks. Empty if it has no manifest for it, or a damaged one.
Placement existing_placement(const StoreDirectory& store, const Catalog& catalog);

/// Writes a model's manifest, for segments that are in the arena. Equal models have one manifest, which other
/// versions may rely on, so a chunk leaves its place there only if that is damaged and the new one is not.
void commit_model(ChangeLock& lock, const Catalog& catalog, Placement placement);

/// A name's history, read under its lock, which is held for as long as this lives.
class HistoryUpdate {
 public:
  HistoryUpdate(ChangeLock& lock, const std::string& name);

  History& history() { return history_; }
  /// Replaces the history, once. `added` are its new versions: unless their manifests and segments are there,
  /// it throws `ConflictError` and leaves the history as it was.
  void write(std::span<const Commit> added = {});

 private:
  void require_present(std::span<const Commit> commits) const;

  ChangeLock& lock_;
  NameLock name_lock_;
  History history_;
};

/// Nanoseconds since 1970, for a new version.
std::int64_t commit_time();

}  // namespace mstore
