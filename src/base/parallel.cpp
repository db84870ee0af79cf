#include "base/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace mstore {

unsigned core_count() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
  return static_cast<unsigned>(CPU_COUNT(&allowed));
}

void parallel_for(std::size_t count, std::uint64_t bytes, const std::function<void(std::size_t)>& work) {
  // Starting a thread costs about as much as hashing a megabyte.
  constexpr std::uint64_t bytes_per_thread = 2 << 20;
  std::uint64_t threads = std::min<std::uint64_t>(count, bytes / bytes_per_thread);
  if (threads > 1) threads = std::min<std::uint64_t>(threads, core_count());
  if (threads <= 1) {
    for (std::size_t i = 0; i < count; ++i) work(i);
    return;
  }

  // Small items go out in strides, so that threads neither fight over the counter nor share cache lines.
  const std::size_t stride = std::clamp<std::uint64_t>((256 << 10) / (bytes / count + 1), 1, 256);
  std::atomic<std::size_t> next = 0;
  std::exception_ptr failure;
  std::mutex failure_mutex;
  const auto run = [&] {
    try {
      for (std::size_t first = next.fetch_add(stride); first < count; first = next.fetch_add(stride)) {
        for (std::size_t i = first; i < std::min(count, first + stride); ++i) work(i);
      }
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
}

}  // namespace mstore
