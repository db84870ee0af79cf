#pragma once

#include <optional>
#include <string>

#include "formats/mxnet/params.hpp"

// A model's tree as the flat list that MXNet thinks in.
namespace mstore::mxnet {

/// Under their flat names. Warns of what that loses.
ArrayList arrays_of(const Model& model);

/// Equal for two arrays of `model` only if they are tied. Not for a placeholder.
std::string tie_of(const Model& model, const Array& array);

}  // namespace mstore::mxnet
