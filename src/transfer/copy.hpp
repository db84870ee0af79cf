#pragma once

#include <vector>

#include "mstore/reports.hpp"
#include "mstore/version.hpp"
#include "store/directory.hpp"

namespace mstore {

/// `Store::copy_with_report`.
TransferReport copy_versions(const StoreDirectory& source, const std::vector<Ref>& refs,
                             const StoreDirectory& destination);

}  // namespace mstore
