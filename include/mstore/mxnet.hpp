#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "mstore/model.hpp"

// Writing MXNet's files, and fitting any model to a Gluon block. `open_file` reads MXNet's files.
namespace mstore::mxnet {

struct ExportOptions {
  std::uint64_t epoch = 0;
  /// By default, `PREFIX-symbol.json`.
  std::optional<std::filesystem::path> symbol_path;
  /// By default, `PREFIX-EPOCH.params`, with at least four digits.
  std::optional<std::filesystem::path> params_path;
  bool remove_amp_cast = remove_amp_cast_by_default;
  /// Write a tied tensor once, as Gluon does: in its first name's place, under its last name. Names
  /// that the graph needs are always written.
  bool deduplicate = false;
};

struct ExportedPaths {
  /// Empty if the model has no graph.
  std::optional<std::filesystem::path> symbol_path;
  std::filesystem::path params_path;
};

/// Both files are written in full before either appears, each by a rename. No folder is made.
MSTORE_API ExportedPaths export_model(const Model& model, const std::string& prefix,
                                      const ExportOptions& options = {});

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
MSTORE_API std::vector<Value> match_parameters(const Model& model, const std::vector<Parameter>& parameters,
                                               const MatchOptions& options = {});

}  // namespace mstore::mxnet
