#pragma once

namespace mstore {

/// How many threads a call may keep busy: `threads_asked_for`, or else as many as both the affinity mask and
/// the cgroup's quota allow.
unsigned thread_count();

/// MSTORE_THREADS, or 0 if it is unset or empty. Throws `ArgumentError` if it is malformed.
unsigned threads_asked_for();

}  // namespace mstore
