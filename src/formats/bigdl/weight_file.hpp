#pragma once

#include "formats/bigdl/messages.hpp"

// The second file of a model saved in two. Neither records the other's name.
namespace mstore::bigdl {

bool is_weight_file(Stretch bytes);

/// The weight file in the model's folder that has its stem, or else the only one there.
std::string find_weight_file(const InputFile& model);

/// Checks the file's MD5, and adds its storages.
void read_weight_file(const InputFile& input, Storages& storages);

}  // namespace mstore::bigdl
