#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>

namespace mstore {

/// What stops the other threads of a call that has failed. The caller gets the cause instead.
struct Cancelled : std::exception {
  const char* what() const noexcept override { return "the call was cancelled"; }
};

/// Calls `work(i)` for each i below `count`, on as many cores as `bytes` of work deserve, this thread
/// among them. The first exception stops the rest and is rethrown. There is no pool for a fork to break.
/// `most_threads` is `thread_count()` unless it is given.
void parallel_for(std::size_t count, std::uint64_t bytes, const std::function<void(std::size_t)>& work,
                  unsigned most_threads = 0);

}  // namespace mstore
