#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "os/context.hpp"

namespace mstore {

/// Threads that work behind a caller's back, and what they have to tell its next call. They have the
/// environment of the thread that made this, and get no signals. The mutex also guards the owner's state.
class Workers {
 public:
  using Lock = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;

  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { stop(); }

  Lock lock() { return Lock(mutex_); }
  void notify() { changed_.notify_all(); }

  /// Without the lock. `loop` returns once `is_stopping`; the library's calls then throw `Cancelled` in it.
  void start(std::function<void()> loop);
  void stop();
  bool is_stopping() const { return stopping_; }

  /// For a worker, with the lock. False if it is to stop.
  bool sleep_until(Lock& lock, const std::function<bool()>& ready, Clock::time_point deadline = {});
  /// Only the first failure is kept until it is thrown.
  void note_failure(const Lock& lock, std::exception_ptr failure);

  /// For a caller, with the lock, which is let go while its `Monitor` runs. That may throw to end the wait.
  void await(Lock& lock, const std::function<bool()>& ready);
  /// Without the lock. Throws the failure, if there is one, or else passes on the warnings.
  void deliver_news();

 private:
  const Environment environment_ = EnvironmentScope::innermost();
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_ = false;
  std::condition_variable changed_;
  /// Guards what follows.
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::vector<std::string> warnings_;
};

}  // namespace mstore
