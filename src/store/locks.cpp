#include "store/locks.hpp"

#include <unistd.h>

#include <set>

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {
namespace {

using Kind = os::FileLock::Kind;

// Whoever waits for the store holds the gate meanwhile, so that neither a stream of overlapping writers nor
// one gc after another can starve the other side.
std::string gate_path(const StoreDirectory& store) {
  return store.locks() + "/gate";
}

std::string lock_path(const StoreDirectory& store) {
  return store.locks() + "/store";
}

Guarded<std::multiset<std::string>>& open_writers() {
  static auto* const writers = new Guarded<std::multiset<std::string>>;
  return *writers;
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

}  // namespace

ChangeLock::ChangeLock(const StoreDirectory& store) {
  const bool existed = store.exists();
  store.make_directories();
  // A waiting gc waits for this process's writer, which must not wait for the gc in turn.
  std::optional<os::FileLock> gate;
  if (!has_open_writer(store)) gate.emplace(gate_path(store)).acquire(Kind::shared);
  lock_.emplace(lock_path(store)).acquire(Kind::shared);
  gate.reset();
  if (!existed) store.mark();
}

NameLock::NameLock(const StoreDirectory& store, const std::string& name)
    : lock_(cat(store.locks(), "/", StoreDirectory::hash_of(name).hex())) {
  lock_.acquire(Kind::exclusive);
}

CollectLock::CollectLock(const StoreDirectory& store, std::chrono::milliseconds wait) {
  if (has_open_writer(store)) {
    throw ConflictError(
        cat("cannot collect ", quote(store.root()), " while this process has a writer open; close it first"));
  }
  store.make_directories();
  const auto deadline = std::chrono::steady_clock::now() + wait;
  os::FileLock gate(gate_path(store));
  if (!gate.acquire(Kind::exclusive, deadline) ||
      !lock_.emplace(lock_path(store)).acquire(Kind::exclusive, deadline)) {
    throw ConflictError(cat("cannot collect ", quote(store.root()), ": another writer has held it for ",
                            wait.count(), " ms; try again when it is done"));
  }
}

OpenWriterMark::OpenWriterMark(const StoreDirectory& store) : key_(writer_key(store)) {
  open_writers().lock()->insert(key_);
}

OpenWriterMark::~OpenWriterMark() {
  const auto writers = open_writers().lock();
  writers->erase(writers->find(key_));
}

}  // namespace mstore
