#pragma once

#include <optional>
#include <string>

#include "mstore/reports.hpp"
#include "store/directory.hpp"

namespace mstore {

/// Checks one version, or everything. Takes no lock: what is removed meanwhile is not damage.
VerifyReport verify_store(const StoreDirectory& store, const std::optional<std::string>& ref);

}  // namespace mstore
