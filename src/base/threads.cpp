#include "base/threads.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <vector>

#include "base/cpu_quota.hpp"
#include "base/variables.hpp"

namespace mstore {
namespace {

/// 0 until it is read. Not a local static, whose guard a forked child could inherit locked.
std::atomic<unsigned> known_quota = 0;

unsigned cpus_in_quota() {
  if (known_quota == 0) known_quota = cpu_quota("/proc/self").value_or(UINT_MAX);
  return known_quota;
}

unsigned cpus_in_mask() {
  // One set holds 1,024 CPUs, and the kernel refuses a mask that is smaller than its own.
  for (std::vector<cpu_set_t> sets(1); sets.size() <= 1024; sets.resize(2 * sets.size())) {
    const std::size_t size = sets.size() * sizeof(cpu_set_t);
    if (::sched_getaffinity(0, size, sets.data()) == 0)
      return static_cast<unsigned>(std::max(CPU_COUNT_S(size, sets.data()), 1));
    if (errno != EINVAL) break;
  }
  return 1;
}

}  // namespace

unsigned threads_asked_for() {
  return count_variable("MSTORE_THREADS", 4096).value_or(0);
}

unsigned thread_count() {
  const unsigned asked = threads_asked_for();
  return asked != 0 ? asked : std::min(cpus_in_mask(), cpus_in_quota());
}

}  // namespace mstore
