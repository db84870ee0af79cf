#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <mutex>

// A process may fork on one thread while others are inside the library. The child then has their memory
// without them, so everything that changes is of one of two kinds:
//
// - Shared state, which a child goes on using, changes only under a `HoldOffFork`, usually a mutex's.
// - A job's state, such as a save's threads, files and locks, has an `Owner`, and a child leaves it alone.
namespace mstore {

/// `fork` waits until no thread has one of these. They nest, and do not exclude each other. While it has
/// one, a thread must not wait for another process, call a `Monitor`, or call into a script.
class HoldOffFork {
 public:
  HoldOffFork() { begin(); }
  /// For a helper of a thread that has one, which must not wait for a fork that waits for that thread.
  struct OnBehalf {};
  explicit HoldOffFork(OnBehalf);
  HoldOffFork(const HoldOffFork&) = delete;
  HoldOffFork& operator=(const HoldOffFork&) = delete;
  ~HoldOffFork() { end(); }

  static bool on_this_thread();

 private:
  friend class ForkSafeMutex;
  static void begin();
  static void end();
};

/// A mutex that a child never inherits locked.
class ForkSafeMutex {
 public:
  void lock() {
    HoldOffFork::begin();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    HoldOffFork::end();
  }

 private:
  std::mutex mutex_;
};

/// A value that cannot be reached without its mutex.
template <typename T>
class Guarded {
 public:
  class Locked {
   public:
    explicit Locked(Guarded& guarded) : lock_(guarded.mutex_), value_(guarded.value_) {}
    T* operator->() const { return &value_; }
    T& operator*() const { return value_; }

   private:
    std::lock_guard<ForkSafeMutex> lock_;
    T& value_;
  };

  Locked lock() { return Locked(*this); }

 private:
  ForkSafeMutex mutex_;
  T value_{};
};

/// The process that began a job.
class Owner {
 public:
  bool is_this_process() const { return process_ == ::getpid(); }

 private:
  pid_t process_ = ::getpid();
};

/// Has each forked child close a descriptor at once. One `HoldOffFork` must span opening it and the first
/// call, and another the second call and closing it.
void close_in_children(int descriptor);
void stop_closing_in_children(int descriptor);

}  // namespace mstore
