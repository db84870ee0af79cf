#pragma once

#include <string>
#include <string_view>

#include "mstore/model.hpp"

namespace mstore {

/// The attached file that leads from a model's stored tensors to its checkpoint's. See schema/conventions.md.
inline constexpr std::string_view checkpoint_recipe_name = "mstore.checkpoint.json";

/// Gives the weights of the folder `prefix`, such as "" or "base/", their checkpoint's names and layout, if
/// that folder has a recipe. It reads no tensor, and the results read their sources as they are written.
void restore_checkpoint_names(const Model& model, const std::string& prefix, Value& tree, Dict& metadata);

}  // namespace mstore
