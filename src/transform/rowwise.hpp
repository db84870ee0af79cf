#pragma once

#include <string>
#include <vector>

#include "mstore/transform.hpp"

namespace mstore {

/// What quantising cost one tensor.
struct QuantizedMatrix {
  std::string name;
  Dims shape;
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;
  double max_error = 0;
  /// The L2 norm of the error over that of the tensor.
  double relative_error = 0;
};

/// Quantises, in place, each tensor of 16-bit or wider floats that has two or more dimensions and is no
/// part of a composite. Tied names stay tied, and are reported once.
std::vector<QuantizedMatrix> quantize_matrices(Value& tree);

}  // namespace mstore
