#pragma once

#include <optional>
#include <string>

#include "formats/io/input.hpp"
#include "mstore/mxnet.hpp"

// A symbol file and a parameter file together.
namespace mstore::mxnet {

/// `X-symbol.json` for `X-0007.params` or `X.params`; empty for any other name.
std::optional<std::string> symbol_path_for(const std::string& params_path);

/// Gives `contents` the graph that lies beside `params_path`, if there is one.
void attach_symbol(const std::string& params_path, Contents& contents);

/// Fills in the paths that a destination implies: it is a prefix, unless it names the `.params` file.
ExportOptions options_for(const Model& model, const std::string& destination, ExportOptions options);

/// `export_model`, without checking the model's hashes.
ExportedPaths write_checkpoint(const Model& model, const std::string& prefix, const ExportOptions& options);

}  // namespace mstore::mxnet
