#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/parallel.hpp"
#include "mstore/monitor.hpp"
#include "os/file_system.hpp"

namespace mstore {

/// What the library takes as given. Tests replace it, to fail calls and to fill segments with little data.
struct Environment {
  os::FileSystem* file_system = &os::FileSystem::real();
  /// A segment is closed once it holds about this much. At most 2 GiB, since its offsets have 32 bits.
  std::uint64_t segment_size = 1 << 30;
  /// The budget of runs that are not the first of their storage, in one version.
  std::size_t most_runs = 4096;
  /// 0 for as many as this process may use.
  unsigned threads = 0;
  /// A long push commits what it has sent this often, for whoever repeats it from another store.
  std::chrono::seconds commit_interval{30};
};

/// Gives its environment to the calls that this thread starts while it lives. Scopes nest, as monitors do.
class EnvironmentScope {
 public:
  explicit EnvironmentScope(const Environment& environment);
  EnvironmentScope(const EnvironmentScope&) = delete;
  EnvironmentScope& operator=(const EnvironmentScope&) = delete;
  ~EnvironmentScope();

  static Environment innermost();

 private:
  Environment environment_;
  const EnvironmentScope* outer_;
};

/// One call's environment, progress and cancelling. It is made where the call enters the library and passed
/// down, also to other threads. Copies are the same call. Thread-safe.
class Context {
 public:
  /// For a call that this thread starts now.
  static Context begin();

  const Environment& environment() const { return environment_; }
  os::FileSystem& file_system() const { return *environment_.file_system; }
  std::uint64_t segment_size() const { return environment_.segment_size; }

  /// Tells this thread's `Monitor`, if it has one. If that throws, the call is cancelled.
  void report(const Progress& progress) const;
  /// Has `report` and `throw_if_cancelled` throw `Cancelled` from now on, on every thread.
  void cancel() const { *cancelled_ = true; }
  void throw_if_cancelled() const;

  /// `mstore::parallel_for`, on this call's threads.
  void parallel_for(std::size_t count, std::uint64_t bytes,
                    const std::function<void(std::size_t)>& work) const;

 private:
  explicit Context(const Environment& environment) : environment_(environment) {}

  Environment environment_;
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace mstore
