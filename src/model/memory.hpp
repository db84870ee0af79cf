#pragma once

#include <cstdint>

#include "mstore/tensor.hpp"

namespace mstore {

/// A writable buffer, 64-byte aligned and zeroed. A large one costs nothing until it is written.
/// `filling` says that all of it is about to be, which makes huge pages worth their price.
Buffer allocate(std::uint64_t size, bool filling);

}  // namespace mstore
