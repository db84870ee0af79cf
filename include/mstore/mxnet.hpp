#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "mstore/model.hpp"

// Writing MXNet's files. `open_file` reads them.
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

}  // namespace mstore::mxnet
