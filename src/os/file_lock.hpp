#pragma once

#include <chrono>
#include <string>

#include "base/fork.hpp"

namespace mstore::os {

/// A `flock` on a descriptor of its own, so that it also excludes other threads. A forked child closes
/// the descriptor at once: it neither keeps the lock alive nor releases it.
class FileLock {
 public:
  enum class Kind : std::uint8_t { shared, exclusive };
  using Deadline = std::chrono::steady_clock::time_point;

  /// Opens the lock file, creating it if need be.
  explicit FileLock(std::string path);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  /// False if the deadline passed first. The `Monitor` can interrupt the wait.
  bool acquire(Kind kind, Deadline deadline = Deadline::max());

 private:
  std::string path_;
  int descriptor_;
  Owner owner_;
};

}  // namespace mstore::os
