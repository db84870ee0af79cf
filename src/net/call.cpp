#include "net/call.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "mstore/error.hpp"

namespace mstore::net {
namespace {

constexpr std::chrono::milliseconds report_interval{50};

}  // namespace

void Call::begin(const char* activity, std::uint64_t total) const {
  shared_->activity = activity;
  shared_->done = 0;
  shared_->total = total;
}

void Call::report() const {
  for (const Branch* at = branch_.get(); at != nullptr; at = at->parent.get()) {
    if (at->stopped) throw Cancelled();
  }
  const std::uint64_t total = shared_->total;
  const auto done = static_cast<std::uint64_t>(std::max<std::int64_t>(shared_->done, 0));
  context_.report({shared_->activity.load(), total > 0 ? std::min(done, total) : done, total});
}

void Call::pause(std::chrono::milliseconds length) const {
  using Clock = std::chrono::steady_clock;
  for (const Clock::time_point end = Clock::now() + length; report(), Clock::now() < end;)
    std::this_thread::sleep_until(std::min(end, Clock::now() + report_interval));
}

Call Call::in_a_hurry() const {
  Call hurried = *this;
  hurried.hurried_ = true;
  return hurried;
}

Call Call::branch() const {
  Call part = *this;
  part.branch_ = std::make_shared<Branch>();
  part.branch_->parent = branch_;
  return part;
}

void Call::together(std::size_t count, unsigned threads,
                    const std::function<void(const Call&, std::size_t)>& work) const {
  const Call part = branch();
  std::atomic<std::size_t> next = 0;
  // Guards the two values below it.
  std::mutex mutex;
  std::exception_ptr failure;
  std::size_t finished = 0;
  std::condition_variable changed;
  const auto guarded = [&](const auto& step) {
    try {
      step();
    } catch (const Cancelled&) {
      next = count;
      part.stop();
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
      next = count;
      part.stop();
    }
  };
  const auto run = [&] {
    guarded([&] {
      for (std::size_t i = next++; i < count; i = next++) work(part, i);
    });
    const std::lock_guard lock(mutex);
    ++finished;
    changed.notify_one();
  };

  {
    std::vector<std::jthread> helpers;
    try {
      while (count > 1 && helpers.size() < std::min<std::size_t>(count, threads)) helpers.emplace_back(run);
    } catch (const std::system_error&) {
      // At the limit of threads, those that did start do all the work.
    }
    if (helpers.empty()) run();
    guarded([&] {
      for (;; part.report()) {
        std::unique_lock lock(mutex);
        if (changed.wait_for(lock, report_interval, [&] { return finished >= helpers.size(); })) break;
      }
    });
  }
  if (failure) std::rethrow_exception(failure);
  part.report();
}

unsigned connection_count(unsigned usual) {
  return count_variable("MSTORE_CONNECTIONS", 256).value_or(usual);
}

}  // namespace mstore::net
