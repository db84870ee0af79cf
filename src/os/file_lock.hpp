#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "base/fork.hpp"
#include "os/context.hpp"

namespace mstore::os {

/// A `flock` on a descriptor of its own, so that it also excludes other threads. A forked child closes
/// the descriptor at once: it neither keeps the lock alive nor releases it. For one thread at a time.
class FileLock {
 public:
  enum class Kind : std::uint8_t { shared, exclusive };
  using Deadline = std::chrono::steady_clock::time_point;

  /// Opens the lock file, creating it if need be.
  explicit FileLock(std::string path);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  const std::string& path() const { return path_; }
  bool try_acquire(Kind kind);
  /// Waits as `wait_until` does.
  void acquire(Kind kind, const Context& context, const std::string& awaited);
  /// Polls until `ready`; false if the deadline passes first. The `Monitor` can interrupt it. After a few
  /// seconds it says on standard error that it waits for `awaited`, and which processes hold this lock.
  bool wait_until(const std::function<bool()>& ready, const Context& context, const std::string& awaited,
                  Deadline deadline = Deadline::max()) const;

  /// False if the file has been removed or replaced, after which holding it excludes nobody.
  bool is_intact() const;
  /// A holder's sign of life; false if it may not write the file.
  bool tend() const;
  /// Whether one was given within the last second.
  bool is_tended() const;

 private:
  void open();
  void close();

  std::string path_;
  int descriptor_ = -1;
  Owner owner_;
};

}  // namespace mstore::os
