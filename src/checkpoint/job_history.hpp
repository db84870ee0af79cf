#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/capture.hpp"
#include "mstore/store.hpp"
#include "store/history.hpp"
#include "store/locks.hpp"

namespace mstore {

/// Empty if the store does not exist yet.
History history_if_any(const StoreDirectory& store, const std::string& name);

/// The history of the name that one job saves under. For one thread at a time.
class JobHistory {
 public:
  /// Takes the versions that are there for the job's own.
  JobHistory(std::string store_path, std::string name);

  /// Does so again, and returns the newest.
  std::optional<Version> catch_up();
  /// Throws `ConflictError` if another job has the name, or has added to it. Removals do no harm.
  Version commit(Capture& capture, const std::vector<std::string>& tags, bool direct);
  bool has_committed() const { return claim_.has_value(); }
  /// As `Store::prune`, but spares the versions from `spared_from` on, and all once another job has added
  /// one. Returns whether any went.
  bool prune(std::size_t keep, std::uint64_t spared_from);
  /// Has the next version's number be above `highest`.
  void reserve_numbers(std::uint64_t highest);
  /// Lets another job have the name.
  void release() { claim_.reset(); }

 private:
  Expect newest_if_own(const StoreDirectory& store) const;

  const std::string store_path_;
  const std::string name_;
  /// Any version above it is another job's.
  std::uint64_t last_known_ = 0;
  std::optional<JobLock> claim_;
};

}  // namespace mstore
