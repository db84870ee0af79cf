#pragma once

#include <memory>

#include "tensor/numbers.hpp"

namespace mstore {

/// A deferred tensor over memory with strides in bytes, converted piece by piece as it is read.
TensorView converted_view(const void* data, DType dtype, Dims shape, Dims byte_strides, Conversion conversion,
                          std::shared_ptr<const void> owner);

}  // namespace mstore
