#pragma once

#include <set>

#include "mstore/store.hpp"
#include "store/directory.hpp"

namespace mstore {

enum class SmallSegments : std::uint8_t { join, leave };

/// `also_repack` names segments to rewrite even if less than half of them is dead. An estimate ignores it.
GcReport collect_garbage(const StoreDirectory& store, const GcOptions& options,
                         SmallSegments small = SmallSegments::join, const std::set<Digest>& also_repack = {});

}  // namespace mstore
