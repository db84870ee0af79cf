#pragma once

#include <string>

#include "mstore/model.hpp"

// Tensors that are read from a model's files whenever their bytes are asked for. So they can pass to a device
// with no mapping, and no copy of the whole. A remote's are fetched `window_size` bytes at a time.
namespace mstore {

/// As `Model::tree`.
Value unread_tree(const Model& model, const Globs& select, const std::string& subtree,
                  std::uint64_t window_size);
/// Every tensor, by its flat name.
Dict unread_tensors(const Model& model, std::uint64_t window_size);

}  // namespace mstore
