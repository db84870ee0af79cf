#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "os/file_lock.hpp"
#include "store/directory.hpp"

// The locks of a store, in the order in which they are taken. Readers take none.
//
// - The store's is shared by changes and exclusive for gc. It guards segments, manifests and tmp/ from
// removal.
// - A name's guards its history, from reading it to replacing it.
// - A model's guards its manifest in the same way.
// - A job's keeps other processes' checkpointers from its name. Nobody waits for it.
//
// Their files can be deleted under a holder, as by a purge of old files. So each holder checks that its lock
// is intact before it does what cannot be undone.
namespace mstore {

/// Held by every change, from before its first look-up until its ref is synced. It keeps gc out, also for
/// other processes that ingest on the holder's behalf.
class ChangeLock {
 public:
  /// Creates the store if need be.
  explicit ChangeLock(StoreDirectory store);

  const StoreDirectory& store() const { return store_; }
  /// Takes the lock anew if its file has gone, and says whether it had: a gc may then have run.
  bool renew();

 private:
  StoreDirectory store_;
  std::optional<os::FileLock> lock_;
};

class NameLock {
 public:
  NameLock(ChangeLock& held, const std::string& name);

  bool is_intact() const { return lock_.is_intact(); }

 private:
  os::FileLock lock_;
};

/// Its file exists only while it is held, since there are as many models as versions.
class ModelLock {
 public:
  ModelLock(ChangeLock& held, const Digest& id);
  ~ModelLock();

  static constexpr std::string_view suffix = ".model";

 private:
  os::FileLock lock_;
};

/// Shared within a process, where a later checkpointer takes over from an earlier one.
class JobLock {
 public:
  /// Throws `ConflictError` if another process has it.
  JobLock(ChangeLock& held, const std::string& name);

 private:
  std::shared_ptr<const os::FileLock> lock_;
};

/// Held by gc, alone.
class CollectLock {
 public:
  CollectLock(const StoreDirectory& store, std::chrono::milliseconds wait);

  /// Throws `ConflictError` if its file has gone, since a change may then have begun.
  void require_intact() const;

 private:
  std::optional<os::FileLock> lock_;
};

/// Whether a change or a gc is running, as far as this user can tell.
bool is_being_changed(const StoreDirectory& store);

/// Notes that this process has a `Writer` open, for which gc would wait in vain.
class OpenWriterMark {
 public:
  explicit OpenWriterMark(const StoreDirectory& store);
  OpenWriterMark(const OpenWriterMark&) = delete;
  OpenWriterMark& operator=(const OpenWriterMark&) = delete;
  ~OpenWriterMark();

 private:
  std::string key_;
};

}  // namespace mstore
