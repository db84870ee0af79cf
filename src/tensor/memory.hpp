#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "mstore/tensor.hpp"

namespace mstore {

/// A writable buffer, 64-byte aligned and zeroed. A large one costs nothing until it is written.
/// `filling` says that all of it is about to be, which makes huge pages worth their price.
Buffer allocate(std::uint64_t size, bool filling);

/// Buffers that are all about to be filled. They lie side by side, so that every byte gets a huge page, and a
/// large one still gives its memory back as soon as it is dropped.
std::vector<Buffer> allocate_together(std::span<const std::uint64_t> sizes);

}  // namespace mstore
