#pragma once

#include "mstore/dtype.hpp"

namespace mstore {

/// Narrower floats are already quantised, and mean little without their scales.
inline bool is_wide_float(DType dtype) {
  return info(dtype).kind == DTypeKind::floating && info(dtype).bits >= 16;
}

}  // namespace mstore
