#pragma once

#include <string>
#include <vector>

#include "mstore/value.hpp"

namespace mstore {

/// Sets and removes parts of a tree by flat name, as `Changes` describes. The tree's tensors are deferred
/// ones, tied by their readers. `origin` is what errors call the tree.
void edit_tree(Value& tree, const Dict& assignments, const std::vector<std::string>& removals,
               const std::string& origin);

/// As `Dict::set` for each of `changes` in turn, in linear time.
void set_members(Dict& dict, const Dict& changes);

}  // namespace mstore
