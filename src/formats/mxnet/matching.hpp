#pragma once

#include <string>
#include <vector>

#include "mstore/model.hpp"

// Fitting any model to a Gluon block.
namespace mstore::mxnet {

/// One parameter object of a block.
struct Parameter {
  /// Its dotted attribute paths; several if it is shared.
  std::vector<std::string> paths;
  /// What checkpoints and early Gluon call it.
  std::vector<std::string> flat_names;
};

struct MatchOptions {
  bool allow_missing = false;
  bool ignore_extra = false;
};

/// Each parameter's value in `model`: a tensor, a sparse composite, or None if it may be missing. One of
/// a parameter's names is enough. Throws `NotFoundError` for a missing parameter or an extra tensor.
std::vector<Value> match_parameters(const Model& model, const std::vector<Parameter>& parameters,
                                    const MatchOptions& options = {});

}  // namespace mstore::mxnet
