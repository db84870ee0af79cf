#pragma once

#include <string>

#include "mstore/model.hpp"

namespace mstore {

/// A model that holds only `subtree` of `whole`, and has `metadata` added. With neither, it is `whole`.
Model part_of(const Model& whole, const std::string& subtree, const Dict& metadata = {});

/// Globs on the flat names of `model`, for `select` within `subtree`.
Globs globs_within(const Model& model, const std::string& subtree, const Globs& select = {});

}  // namespace mstore
