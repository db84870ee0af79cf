#pragma once

#include "mstore/reports.hpp"
#include "mstore/version.hpp"
#include "store/directory.hpp"

namespace mstore {

UsageReport measure_usage(const StoreDirectory& store);

/// What a version has in common with the other names in its store.
struct Sharing {
  std::uint64_t shared_bytes = 0;
  std::vector<std::string> names;
  /// For each storage, the part of its bytes that another name also holds: 0 to 1.
  std::vector<double> storages;
};

Sharing find_sharing(const StoreDirectory& store, const Ref& ref);

}  // namespace mstore
