#pragma once

#include "mstore/tensor.hpp"

// No script has a type for elements under 8 bits, so each gets their bytes.
namespace mstore::facade {

inline bool has_whole_rows(const TensorView& packed) {
  return packed.shape().back() * info(packed.dtype()).bits % 8 == 0;
}

/// Rows stay rows if they are whole bytes.
inline Dims packed_shape(const TensorView& tensor) {
  Dims shape = tensor.shape();
  shape.back() = shape.back() * info(tensor.dtype()).bits / 8;
  if (!has_whole_rows(tensor)) shape = {static_cast<std::int64_t>(tensor.nbytes())};
  return shape;
}

inline TensorView packed_bytes(const TensorView& tensor) {
  return {tensor.buffer(), tensor.offset(), DType::uint8, packed_shape(tensor)};
}

}  // namespace mstore::facade
