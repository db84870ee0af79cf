#pragma once

#include "formats/registry.hpp"

namespace mstore::mxnet {

std::vector<Format> formats();

}  // namespace mstore::mxnet
