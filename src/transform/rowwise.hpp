#pragma once

#include <vector>

#include "mstore/reports.hpp"
#include "mstore/transform.hpp"

namespace mstore {

/// Quantises, in place, each tensor of 16-bit or wider floats that has two or more dimensions and is no
/// part of a composite. Tied names stay tied, and are reported once.
std::vector<QuantizedMatrix> quantize_matrices(Value& tree);

}  // namespace mstore
