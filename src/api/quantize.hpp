#pragma once

#include <string>
#include <utility>
#include <vector>

#include "mstore/model.hpp"
#include "transform/rowwise.hpp"

namespace mstore {

struct QuantizeReport {
  std::vector<QuantizedMatrix> matrices;
  /// Of all the model's tensors, counting a tie once.
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;
  double max_error = 0;
};

/// A model in memory, with the matrices of `original` as per-row int8. Messages call it `origin`.
std::pair<Model, QuantizeReport> quantize_model(const Model& original, const std::string& origin);

Value plain(const QuantizedMatrix& matrix);
Value plain(const QuantizeReport& report);

}  // namespace mstore
