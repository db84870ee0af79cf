#pragma once

#include <optional>
#include <string>

namespace mstore {

/// The tightest CPU quota of a process's cgroup and those above it, in version 1 or 2, rounded up to whole
/// CPUs. Empty if there is none, or it cannot be read. `process` is a folder such as "/proc/self".
std::optional<unsigned> cpu_quota(const std::string& process);

}  // namespace mstore
