#pragma once

#include "mstore/store.hpp"
#include "store/directory.hpp"

namespace mstore {

enum class SmallSegments : std::uint8_t { join, leave };

GcReport collect_garbage(const StoreDirectory& store, const GcOptions& options,
                         SmallSegments small = SmallSegments::join);

}  // namespace mstore
