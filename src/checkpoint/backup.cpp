#include "checkpoint/backup.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "checkpoint/job_history.hpp"
#include "net/retry.hpp"
#include "transfer/pull.hpp"
#include "transfer/push.hpp"
#include "transfer/remote_cache.hpp"
#include "transfer/remote_notes.hpp"

namespace mstore {
namespace {

/// Either history may change between a look and the transfer, as by a prune.
constexpr int most_looks = 4;

/// A history's versions, as they are known across stores.
class KnownVersions {
 public:
  explicit KnownVersions(History& history) {
    for (const Commit& commit : history.commits()) all_.emplace(commit.id, commit.created);
  }
  bool has(const Commit& commit) const { return all_.contains({commit.id, commit.created}); }

 private:
  std::set<std::pair<Digest, std::int64_t>> all_;
};

struct NextPush {
  NameRequests requests;
  std::uint64_t through = 0;
};

/// One version, but with it all that the remote lacks from before one that it has. Those are of a run that
/// was left behind: together they displace the remote's newest only once, and they take no tag from it.
NextPush next_push(History& local, History& remote, std::uint64_t pushed_through) {
  const KnownVersions there(remote);
  std::uint64_t last_shared = 0;
  for (const Commit& commit : local.commits()) last_shared = there.has(commit) ? commit.number : last_shared;

  NextPush next;
  std::set<std::uint64_t> numbers;
  for (const Commit& commit : local.commits()) {
    next.through = commit.number;
    if (commit.number <= pushed_through || there.has(commit)) continue;
    next.requests.commits.push_back(commit);
    next.requests.lines.emplace_back(0, commit.number);
    numbers.insert(commit.number);
    if (commit.number > last_shared) break;
  }
  for (const auto& [tag, number] : local.tags()) {
    if (numbers.contains(number) && (number > last_shared || !remote.tags().contains(tag)))
      next.requests.tags[tag] = number;
  }
  return next;
}

}  // namespace

Backup::Backup(std::string store_path, std::string name, std::shared_ptr<remote::Client> client)
    : store_path_(std::move(store_path)), name_(std::move(name)), client_(std::move(client)) {
  client_->backend().require_writable();
}

remote::RemoteHistory Backup::look(const net::Call& call, const StoreDirectory& store) {
  remote::RootPtr root = RemoteNotes(store, *client_).read_root(call);
  if (!root) {
    // A push would begin a new remote, perhaps under a disk that is not mounted.
    if (standing().has_seen_remote) throw RemoteError(cat("the remote ", quote(location()), " has gone"));
    return remote::RemoteHistory::empty(name_, location());
  }
  standing_.lock()->has_seen_remote = true;
  for (;;) {
    try {
      return client_->history(call, *root, name_);
    } catch (const remote::MissingObject&) {
      if (!client_->move_on(call, root)) throw;
    }
  }
}

void Backup::reach() {
  const net::Call call = net::Call().in_a_hurry();
  look(call, StoreDirectory(store_path_, call.context()));
}

void Backup::accept(std::uint64_t remote_counter) {
  const auto standing = standing_.lock();
  standing->remote_counter = std::max(standing->remote_counter, remote_counter);
}

void Backup::require_no_rival(History& local, History& remote) {
  if (remote.size() == 0) return;
  const Commit& newest = remote.commits().back();
  if (newest.number <= standing().remote_counter || KnownVersions(local).has(newest)) return;
  throw ConflictError(cat("another job has pushed v", newest.number, " of ", remote.describe(),
                          ", so this one's checkpoints stay in ", quote(store_path_),
                          ". Give each job its own name, or resume from latest()"));
}

bool Backup::push_next() {
  const net::Call call;
  const StoreDirectory store(store_path_, call.context());
  const std::uint64_t pushed_through = standing().pushed_through;
  const History found = history_if_any(store, name_);
  if (found.size() == 0 || found.at(found.size() - 1).number <= pushed_through) return false;

  for (int looks = 1;; ++looks) {
    History remote = std::move(look(call, store).versions);
    // After the remote's, so that it knows whatever has been pushed or pulled from this store meanwhile.
    History local = History::read(store, name_);
    require_no_rival(local, remote);
    accept(remote.counter());
    NextPush next = next_push(local, remote, pushed_through);
    try {
      if (!next.requests.commits.empty()) {
        const Expect expect = remote.size() > 0 ? remote.version(remote.commits().back()) : Expect::absent();
        const TransferReport report =
            push_commits(call, store, std::move(local), std::move(next.requests), *client_, expect);
        for (const Version& copy : report.versions) accept(copy.number);
      }
      const auto standing = standing_.lock();
      standing->pushed_through = std::max(pushed_through, next.through);
      standing->has_seen_remote = true;
      return true;
    } catch (const ConflictError&) {
      if (looks == most_looks) throw;
    } catch (const NotFoundError&) {
      // If it is the remote that has gone, the next look says so.
      if (looks == most_looks) throw;
    }
  }
}

bool Backup::pull_if_newer() {
  const net::Call call;
  const StoreDirectory store(store_path_, call.context());
  for (int looks = 1;; ++looks) {
    History local = history_if_any(store, name_);
    remote::RemoteHistory remote = look(call, store);
    const std::uint64_t remote_counter = remote.versions.counter();
    bool is_behind = local.size() > 0;
    if (remote.versions.size() > 0) {
      const Commit theirs = remote.versions.commits().back();
      const Commit ours = local.size() > 0 ? local.commits().back() : Commit();
      const bool has_ours = KnownVersions(remote.versions).has(ours);
      const bool has_theirs = KnownVersions(local).has(theirs);
      // The clock decides only between two runs that have parted.
      const bool is_newer = !has_theirs && (local.size() == 0 || has_ours || theirs.created > ours.created);
      try {
        if (is_newer) pull_on_top(call, *client_, std::move(remote), store, local.counter());
      } catch (const NotFoundError&) {
        if (looks == most_looks) throw;
        continue;
      }
      is_behind = !is_newer && !has_ours;
    }
    accept(remote_counter);
    return !is_behind;
  }
}

bool Backup::may_pass(const Error& error) {
  if (!is_outage(error, store_path_)) return false;
  // Keys that have worked may be renewed. Those that never have, like a mistyped bucket, are a mistake.
  const auto* answer = dynamic_cast<const RemoteError*>(&error);
  const bool is_refusal =
      answer != nullptr && answer->status() / 100 == 4 && !net::is_transient(answer->status());
  return !is_refusal || standing().has_seen_remote;
}

}  // namespace mstore
