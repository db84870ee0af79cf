#pragma once

#include "formats/registry.hpp"

namespace mstore::bigdl {

std::vector<Format> formats();

}  // namespace mstore::bigdl
