#pragma once

#include <map>
#include <span>
#include <string>

#include "formats/io/input.hpp"

namespace mstore::zip {

/// Reads these members on all cores, and gives the cause for each one that fails its CRC or cannot be read.
std::map<const StoredMember*, std::string> find_damage(std::span<const StoredMember* const> members);

}  // namespace mstore::zip
