#pragma once

#include "mstore/tensor.hpp"
#include "object.hpp"

namespace mstore::host {

/// A DLPack capsule that keeps the tensor's memory alive. Its elements have the type of those in the capsule
/// `sample`, which must be of the same size.
Object dlpack_capsule(const TensorView& tensor, PyObject* sample);

}  // namespace mstore::host
