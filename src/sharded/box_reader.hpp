#pragma once

#include <span>

#include "model/source.hpp"

namespace mstore::sharded {

/// A block of a stored tensor, and the memory to fill with it in C order.
struct BoxRead {
  std::uint32_t entry = 0;
  Dims offsets;
  Dims lengths;
  std::span<std::byte> out;
};

/// Reads only what the blocks need, on all cores, and keeps none of it. A remote sends whole chunks, once
/// each.
void read_boxes(Source& source, std::span<const BoxRead> reads);

}  // namespace mstore::sharded
