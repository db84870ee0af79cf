#include "base/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "base/fork.hpp"
#include "base/threads.hpp"

namespace mstore {

void parallel_for(std::size_t count, std::uint64_t bytes, const std::function<void(std::size_t)>& work,
                  unsigned most_threads) {
  // Starting a thread costs about as much as hashing a megabyte.
  constexpr std::uint64_t bytes_per_thread = 2 << 20;
  std::uint64_t threads = std::min<std::uint64_t>(count, bytes / bytes_per_thread);
  if (threads > 1)
    threads = std::min<std::uint64_t>(threads, most_threads != 0 ? most_threads : thread_count());
  if (threads <= 1) {
    for (std::size_t i = 0; i < count; ++i) work(i);
    return;
  }

  // Small items go out in strides, so that threads neither fight over the counter nor share cache lines.
  const std::size_t stride = std::clamp<std::uint64_t>((256 << 10) / (bytes / count + 1), 1, 256);
  std::atomic<std::size_t> next = 0;
  std::exception_ptr failure;
  std::mutex failure_mutex;
  std::atomic<bool> cancelled = false;
  const auto run = [&, holding_off_fork = HoldOffFork::on_this_thread()] {
    std::optional<HoldOffFork> hold;
    if (holding_off_fork) hold.emplace(HoldOffFork::OnBehalf());
    try {
      for (std::size_t first = next.fetch_add(stride); first < count; first = next.fetch_add(stride)) {
        for (std::size_t i = first; i < std::min(count, first + stride); ++i) work(i);
      }
    } catch (const Cancelled&) {
      next = count;
      cancelled = true;
    } catch (...) {
      next = count;
      const std::lock_guard lock(failure_mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < threads) helpers.emplace_back(run);
    } catch (const std::system_error&) {
      // At the limit of threads, those that did start do all the work.
    }
    run();
  }
  if (failure) std::rethrow_exception(failure);
  if (cancelled) throw Cancelled();
}

}  // namespace mstore
