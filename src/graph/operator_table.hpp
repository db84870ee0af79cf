#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "mstore/graph.hpp"

// What a graph does not say about MXNet's own operators. Imports fill in missing counts and inputs from
// here, so changing an answer changes the ids that existing files give.
namespace mstore::graph {

/// An operator's inputs in order. The last `auxiliary` of them are updated in place.
struct Signature {
  std::vector<std::string> inputs;
  std::size_t auxiliary = 0;
};

/// Empty for an operator that is not in the table, such as Custom.
Signature builtin_signature(const GraphNode& node);
/// Hidden outputs included.
std::uint32_t builtin_outputs(const GraphNode& node);

bool is_batch_norm(const GraphNode& node);
bool is_amp_cast(const GraphNode& node);

/// Empty if the node lacks it.
std::string attribute_of(const GraphNode& node, const std::string& key);
/// As in "node 3 ('fc1')".
std::string node_text(std::size_t index, const GraphNode& node);
/// A tensor's name without its `arg:` or `aux:`.
std::string variable_name(const std::string& tensor);

}  // namespace mstore::graph
