#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/directory.hpp"

namespace mstore {

/// What a name has in common with older ones. Bytes are those of distinct chunks, over all its versions.
struct Kin {
  struct Share {
    /// An earlier place in the list.
    std::size_t with = 0;
    std::uint64_t bytes = 0;
  };

  std::string name;
  std::uint64_t versions = 0;
  std::uint64_t stored_bytes = 0;
  /// What no other name holds, older or newer.
  std::uint64_t exclusive_bytes = 0;
  /// The older name that holds the most of it, then the one that holds the most of the rest, and so on. Of
  /// equals, the oldest is taken.
  std::vector<Share> shares;
};

/// Every name, in the order of their oldest versions. It reads each manifest once for a name, and no weights.
std::vector<Kin> find_kinship(const StoreDirectory& store);

}  // namespace mstore
