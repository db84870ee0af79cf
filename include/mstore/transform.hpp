#pragma once

#include <string_view>

#include "mstore/value.hpp"

// Rearranging and quantising tensors. Every function is thread-safe, leaves its argument as it was, and
// returns writable memory of its own.
namespace mstore {

/// A copy of `tree` whose tensors lie end to end, in C order, in one storage for each dtype.
/// Tied tensors stay tied; views that merely overlap become independent.
MSTORE_API Value compact(const Value& tree);

/// Zeros in the layout that a save would give `tree`: the same storages, offsets, strides and ties, on
/// pages that cost nothing until they are written. A sparse composite keeps its indices.
MSTORE_API Value zeros_like(const Value& tree);

/// `tree` with its floats of 16 bits or more as `dtype`, which must be one of those too. Ties stay, and
/// values are rounded to the nearest. Other tensors, those that are of `dtype` already and the parts of
/// composites are not copied: they go on viewing the same memory.
MSTORE_API Value cast(Value tree, DType dtype);

/// The kind of `Composite` that `quantize` makes.
inline constexpr std::string_view rowwise_int8 = "rowwise_int8";

/// BigDL's symmetric int8, with one scale for each index of the first dimension; a vector is one row.
/// The parts are `values`, and each row's `max`, `min` and `sum` in float32. Other floating types are first
/// converted to float32. Throws `ArgumentError` for NaN or an infinity.
MSTORE_API Composite quantize(const TensorView& tensor);

/// The float32 tensor that a `rowwise_int8` composite stands for.
MSTORE_API TensorView dequantize(const Composite& composite);

}  // namespace mstore
