#pragma once

#include <string>
#include <utility>

#include "mstore/model.hpp"

namespace mstore {

/// A model in memory, with the matrices of `original` as per-row int8. Messages call it `origin`.
std::pair<Model, QuantizeReport> quantize_model(const Model& original, const std::string& origin);

}  // namespace mstore
