#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace mstore {

/// The cores that this process may use.
unsigned core_count();

/// Calls `work(i)` for each i below `count`, on as many cores as `bytes` of work deserve, this thread
/// among them. The first exception stops the rest and is rethrown. There is no pool for a fork to break.
void parallel_for(std::size_t count, std::uint64_t bytes, const std::function<void(std::size_t)>& work);

}  // namespace mstore
