#pragma once

#include <cstdint>
#include <vector>

#include "sharded/plan.hpp"

namespace mstore::sharded {

/// Chunks of one storage that follow each other, and the rank that stores them.
struct Share {
  std::uint32_t storage = 0;
  /// In the storage.
  std::uint32_t first = 0;
  std::uint32_t end = 0;
  std::uint32_t owner = 0;
};

/// In the catalog's order. A chunk stays with the rank that holds it, and one that spans a few ranks goes to
/// one of those. Past the allowance, short shares are joined and fewer ranks write.
std::vector<Share> deal_shares(const Plan& plan, std::uint32_t ranks);

}  // namespace mstore::sharded
