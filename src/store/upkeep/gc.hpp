#pragma once

#include "mstore/store.hpp"
#include "store/directory.hpp"

namespace mstore {

GcReport collect_garbage(const StoreDirectory& store, const GcOptions& options);

}  // namespace mstore
