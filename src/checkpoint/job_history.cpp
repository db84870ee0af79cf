#include "checkpoint/job_history.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "store/history_edits.hpp"
#include "store/transaction.hpp"

namespace mstore {

History history_if_any(const StoreDirectory& store, const std::string& name) {
  return store.exists() ? History::read(store, name) : History::in_memory(name, store.root(), 0, {}, {});
}

JobHistory::JobHistory(std::string store_path, std::string name)
    : store_path_(std::move(store_path)), name_(std::move(name)) {
  check_name(name_);
  catch_up();
}

std::optional<Version> JobHistory::catch_up() {
  const History history = history_if_any(StoreDirectory(store_path_), name_);
  last_known_ = history.counter();
  if (history.size() == 0) return {};
  return history.version(history.at(history.size() - 1));
}

Expect JobHistory::newest_if_own(const StoreDirectory& store) const {
  const History history = History::read(store, name_);
  if (history.size() == 0) return Expect::absent();
  const Version newest = history.version(history.at(history.size() - 1));
  if (newest.number <= last_known_) return newest;
  throw ConflictError(cat("another job has saved v", newest.number, " of ", history.describe(),
                          "; nothing was saved. Give each job its own name, or resume from latest()"));
}

Version JobHistory::commit(Capture& capture, const std::vector<std::string>& tags, bool direct) {
  const Description description = capture.describe();
  ChangeLock lock{StoreDirectory(store_path_)};
  for (Expect expect = newest_if_own(lock.store());;) {
    if (!claim_) claim_.emplace(lock, name_);
    try {
      Transaction transaction(lock, name_, {tags, expect, direct});
      transaction.ingest().write(capture.storages());
      Version version = transaction.commit(description);
      last_known_ = version.number;
      return version;
    } catch (const ConflictError&) {
      // The job itself may have removed its newest version meanwhile.
      const Expect before = std::exchange(expect, newest_if_own(lock.store()));
      if (before.number == expect.number) throw;
    } catch (const SystemError&) {
      // If only the last sync failed, the version is there, and is no rival's.
      const History history = History::read(lock.store(), name_);
      if (history.counter() == last_known_ + 1) ++last_known_;
      throw;
    }
  }
}

bool JobHistory::prune(std::size_t keep, std::uint64_t spared_from) {
  const auto prune_in = [&](History& history) {
    const std::vector<Commit>& commits = history.commits();
    if (!commits.empty() && commits.back().number > last_known_) return false;
    const auto spared = std::ranges::lower_bound(commits, spared_from, {}, &Commit::number);
    return !edit::prune(history, std::max(keep, static_cast<std::size_t>(commits.end() - spared)), {})
                .empty();
  };
  const StoreDirectory store(store_path_);
  if (History trial = History::read(store, name_); !prune_in(trial)) return false;
  ChangeLock lock(store);
  HistoryUpdate update(lock, name_);
  prune_in(update.history());
  update.write();
  return true;
}

void JobHistory::reserve_numbers(std::uint64_t highest) {
  if (highest <= last_known_) return;
  ChangeLock lock{StoreDirectory(store_path_)};
  HistoryUpdate update(lock, name_);
  // A rival's version must still show as one.
  if (update.history().counter() != last_known_) return;
  update.history().reserve_numbers(highest);
  update.write();
  last_known_ = highest;
}

}  // namespace mstore
