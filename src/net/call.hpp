#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "os/context.hpp"

namespace mstore::net {

/// One call of the library that talks to another machine: its context, its progress and its count of
/// requests. Copies are the same call. Thread-safe.
class Call {
 public:
  explicit Call(Context context = Context::begin()) : context_(std::move(context)) {}

  const Context& context() const { return context_; }

  /// Starts a stage of the progress. `activity` is a literal.
  void begin(const char* activity, std::uint64_t total = 0) const;
  /// It wraps round, so a guess can be taken back.
  void expect(std::uint64_t more) const { shared_->total += more; }
  /// Negative for bytes that must be moved again.
  void advance(std::int64_t bytes) const { shared_->done += bytes; }
  /// Tells this thread's `Monitor`, if it has one, and throws once the call has been stopped. Whoever waits
  /// calls it every 50 ms or so.
  void report() const;
  /// Sleeps, and reports meanwhile.
  void pause(std::chrono::milliseconds length) const;

  void count_request() const { ++shared_->requests; }
  std::uint64_t requests() const { return shared_->requests; }

  /// The same call, for requests that have a way out and should fail within a few seconds.
  Call in_a_hurry() const;
  bool is_in_a_hurry() const { return hurried_; }

  /// Calls `work(branch, i)` for each i below `count`, in order, on up to `threads` threads that mostly wait.
  /// This thread reports meanwhile. The first exception stops `branch`, but not this call, and is rethrown.
  void together(std::size_t count, unsigned threads,
                const std::function<void(const Call& branch, std::size_t i)>& work) const;
  /// A part of this call that can be stopped by itself.
  Call branch() const;
  /// Has `report` throw `Cancelled` from now on, in this branch and those below it.
  void stop() const { branch_->stopped = true; }

 private:
  struct Shared {
    std::atomic<const char*> activity = "waiting";
    std::atomic<std::int64_t> done = 0;
    std::atomic<std::uint64_t> total = 0;
    std::atomic<std::uint64_t> requests = 0;
  };
  struct Branch {
    std::shared_ptr<const Branch> parent;
    std::atomic<bool> stopped = false;
  };

  Context context_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::shared_ptr<Branch> branch_ = std::make_shared<Branch>();
  bool hurried_ = false;
};

/// How many requests a transfer keeps in flight: MSTORE_CONNECTIONS, or else `usual`.
unsigned connection_count(unsigned usual);

}  // namespace mstore::net
