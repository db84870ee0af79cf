#pragma once

#include <functional>
#include <optional>

#include "mstore/model.hpp"
#include "tree/tables.hpp"

namespace mstore {

/// Gives the value for the tensor leaf with this entry.
using LeafMaker = std::function<Value(std::uint32_t entry)>;

/// The tree, pruned as `Model::tree` says. `make_leaf` is called for the selected tensors only, in order.
Value decode_tree(const TreeTables& tables, const Globs& select, const LeafMaker& make_leaf);

Dict decode_metadata(const TreeTables& tables);

/// The entries that `decode_tree` would ask for.
std::vector<std::uint32_t> select_entries(const TreeTables& tables, const Globs& select);

}  // namespace mstore
