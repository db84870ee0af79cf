#include "store/locks.hpp"

#include <unistd.h>

#include <map>
#include <set>

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {
namespace {

using Kind = os::FileLock::Kind;

std::string lock_path(const StoreDirectory& store) {
  return store.locks() + "/store";
}

Guarded<std::multiset<std::string>>& open_writers() {
  static auto* const writers = new Guarded<std::multiset<std::string>>;
  return *writers;
}

using Jobs = std::map<std::string, std::weak_ptr<const os::FileLock>>;

Guarded<Jobs>& running_jobs() {
  static auto* const jobs = new Guarded<Jobs>;
  return *jobs;
}

/// The same for every path to one store, and not for a forked child.
std::string writer_key(const StoreDirectory& store) {
  const os::Status found = os::status(store.root()).value_or(os::Status());
  return cat(::getpid(), " ", found.device, " ", found.inode);
}

bool has_open_writer(const StoreDirectory& store) {
  const std::string key = writer_key(store);
  return open_writers().lock()->contains(key);
}

bool is_held(const std::string& path) {
  try {
    return os::status(path) && !os::FileLock(path).try_acquire(Kind::exclusive);
  } catch (const SystemError&) {
    return false;
  }
}

/// Takes the store's lock. Whoever waits for it holds the gate meanwhile, so that neither a stream of
/// overlapping writers nor one gc after another can starve the other side. It also holds a promise to tend
/// the gate, so one that has been stopped shows, and is passed. Release 1 makes no such promise.
bool queue_for(os::FileLock& lock, Kind kind, const StoreDirectory& store, os::FileLock::Deadline deadline) {
  const std::string promise_path = store.locks() + "/tending";
  os::FileLock gate(store.locks() + "/gate");
  std::optional<os::FileLock> promise;
  bool has_gate = false;
  const auto ready = [&] {
    has_gate = has_gate || gate.try_acquire(kind);
    if (!has_gate && (gate.is_tended() || !is_held(promise_path))) return false;
    if (lock.try_acquire(kind)) return true;
    if (has_gate && gate.tend())
      (promise ? *promise : promise.emplace(promise_path)).try_acquire(Kind::shared);
    return false;
  };
  const std::string awaited = kind == Kind::shared ? "a gc, which is running or waiting for another writer"
                                                   : "other writers to finish";
  return lock.wait_until(ready, store.context(), awaited, deadline);
}

/// The lock's folder may have gone with the lock.
std::string locks_of(ChangeLock& held) {
  held.renew();
  return held.store().locks();
}

}  // namespace

ChangeLock::ChangeLock(StoreDirectory store) : store_(std::move(store)) {
  const bool existed = store_.exists();
  store_.make_directories();
  lock_.emplace(lock_path(store_));
  // A waiting gc waits for this process's writer, which must not wait for the gc in turn.
  if (has_open_writer(store_)) {
    lock_->acquire(Kind::shared, store_.context(), "a gc");
  } else {
    queue_for(*lock_, Kind::shared, store_, os::FileLock::Deadline::max());
  }
  if (!existed) store_.mark();
}

bool ChangeLock::renew() {
  if (lock_ && lock_->is_intact()) return false;
  store_.require();
  store_.make_directories();
  // Past the gate, since this change may hold a name that the writers before a waiting gc need.
  lock_.emplace(lock_path(store_)).acquire(Kind::shared, store_.context(), "a gc");
  return true;
}

NameLock::NameLock(ChangeLock& held, const std::string& name)
    : lock_(cat(locks_of(held), "/", StoreDirectory::hash_of(name).hex())) {
  lock_.acquire(Kind::exclusive, held.store().context(), cat("another change to ", quote(name)));
}

ModelLock::ModelLock(ChangeLock& held, const Digest& id) : lock_(cat(locks_of(held), "/", id.hex(), suffix)) {
  lock_.acquire(Kind::exclusive, held.store().context(), "another commit of an equal model");
}

ModelLock::~ModelLock() {
  // While it is held, so that whoever gets this file next finds it removed, and starts again.
  ::unlink(lock_.path().c_str());
}

JobLock::JobLock(ChangeLock& held, const std::string& name) {
  const std::string file = cat("/", StoreDirectory::hash_of(name).hex(), ".job");
  const std::string path = locks_of(held) + file;
  const auto jobs = running_jobs().lock();
  std::erase_if(*jobs, [](const auto& job) { return job.second.expired(); });
  std::weak_ptr<const os::FileLock>& known = (*jobs)[writer_key(held.store()) + file];
  if ((lock_ = known.lock())) return;
  const auto fresh = std::make_shared<os::FileLock>(path);
  if (!fresh->try_acquire(Kind::exclusive)) {
    throw ConflictError(cat("another job is saving checkpoints of ", quote(name), " in ",
                            quote(held.store().root()),
                            "; nothing was saved. Give each job its own name, and save from one rank only"));
  }
  known = lock_ = fresh;
}

CollectLock::CollectLock(const StoreDirectory& store, std::chrono::milliseconds wait) {
  if (has_open_writer(store)) {
    throw ConflictError(
        cat("cannot collect ", quote(store.root()), " while this process has a writer open; close it first"));
  }
  store.make_directories();
  if (!queue_for(lock_.emplace(lock_path(store)), Kind::exclusive, store,
                 std::chrono::steady_clock::now() + wait)) {
    throw ConflictError(cat("cannot collect ", quote(store.root()), ": another writer has held it for ",
                            wait.count(), " ms; try again when it is done"));
  }
  // Those of writers that were killed.
  for (const std::string& name : os::list_directory(store.locks())) {
    if (name.ends_with(ModelLock::suffix)) ::unlink(cat(store.locks(), "/", name).c_str());
  }
}

void CollectLock::require_intact() const {
  if (lock_->is_intact()) return;
  throw ConflictError(
      cat(quote(lock_->path()), " was deleted while gc held it, so gc has stopped; run it again"));
}

bool is_being_changed(const StoreDirectory& store) {
  return is_held(lock_path(store));
}

OpenWriterMark::OpenWriterMark(const StoreDirectory& store) : key_(writer_key(store)) {
  open_writers().lock()->insert(key_);
}

OpenWriterMark::~OpenWriterMark() {
  const auto writers = open_writers().lock();
  writers->erase(writers->find(key_));
}

}  // namespace mstore
