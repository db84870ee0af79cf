#pragma once

namespace mstore {

/// How many threads a call may keep busy.
unsigned thread_count();

}  // namespace mstore
