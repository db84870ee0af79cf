#pragma once

#include "formats/io/input.hpp"

/// One array, which is the whole tree.
namespace mstore::npy {

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::npy

/// A zip of named arrays. MXNet 2.0's flavour adds bfloat16 and sparse arrays.
namespace mstore::npz {

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::npz
