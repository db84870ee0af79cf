#pragma once

#include "arena/manifest.hpp"
#include "mstore/reports.hpp"
#include "store/directory.hpp"

namespace mstore {

UsageReport measure_usage(const StoreDirectory& store);

/// What `manifest`, a version of `name`, shares with the store's other names.
Sharing find_sharing(const StoreDirectory& store, const std::string& name, const Manifest& manifest);

}  // namespace mstore
