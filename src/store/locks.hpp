#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "os/file_lock.hpp"
#include "store/directory.hpp"

namespace mstore {

/// Held by every change, from before its first look-up until its ref is synced. It keeps gc out.
class ChangeLock {
 public:
  /// Creates the store if need be.
  explicit ChangeLock(const StoreDirectory& store);

 private:
  std::optional<os::FileLock> lock_;
};

/// Guards one name's history. Needs a `ChangeLock`.
class NameLock {
 public:
  NameLock(const StoreDirectory& store, const std::string& name);

 private:
  os::FileLock lock_;
};

/// Held by gc, alone.
class CollectLock {
 public:
  CollectLock(const StoreDirectory& store, std::chrono::milliseconds wait);

 private:
  std::optional<os::FileLock> lock_;
};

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
