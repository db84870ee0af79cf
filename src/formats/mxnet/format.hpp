#pragma once

#include "formats/io/input.hpp"

/// A list of arrays, or a symbol JSON.
namespace mstore::mxnet {

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);
/// `path` is a prefix, unless it names the `.params` file.
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::mxnet
