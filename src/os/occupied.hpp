#pragma once

#include <cstdint>
#include <string>

namespace mstore::os {

/// A file's size less its holes; 0 for anything else. For files that are written out of order and may be
/// unfinished.
std::uint64_t occupied_bytes(const std::string& path);

}  // namespace mstore::os
