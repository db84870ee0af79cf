#pragma once

#include <string>
#include <unordered_map>

#include "mstore/graph.hpp"

namespace mstore::graph {

/// What a graph tells of one of its variables.
struct Role {
  /// An operator updates it in place, so a checkpoint calls it `aux:`.
  bool auxiliary = false;
  /// Set if it feeds a Custom node that is not registered, and so might be auxiliary: the message for that.
  std::string doubt;
};

/// The top-level variables, by name.
std::unordered_map<std::string, Role> variable_roles(const Graph& graph);

}  // namespace mstore::graph
