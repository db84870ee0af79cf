#include "graph/roles.hpp"

#include "base/text.hpp"
#include "graph/custom.hpp"
#include "mstore/error.hpp"

namespace mstore::graph {

std::unordered_map<std::string, Role> variable_roles(const Graph& graph) {
  std::unordered_map<std::string, Role> roles;
  for (std::size_t id = 0; id < graph.nodes().size(); ++id) {
    const GraphNode& node = graph.nodes()[id];
    if (node.is_variable()) roles.try_emplace(node.name);
    const auto instance = node.is_custom() ? try_create(node) : nullptr;
    const Signature signature = instance ? signature_of(*instance) : builtin_signature(node);
    if (instance && signature.inputs.size() != node.inputs.size()) {
      throw ArgumentError(cat(node_text(id, node), " has ", node.inputs.size(),
                              " inputs, and the registered ", quote(attribute_of(node, "op_type")), " takes ",
                              signature.inputs.size(),
                              "; register the operator that the graph was made with"));
    }
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const GraphNode& input = graph.nodes()[node.inputs[i].node];
      if (!input.is_variable()) continue;
      Role& role = roles[input.name];
      // With no signature, the count of updates is the only sign.
      role.auxiliary |= i < signature.inputs.size() ? i >= signature.inputs.size() - signature.auxiliary
                                                    : node.inputs[i].version > 0;
      if (node.is_custom() && !instance && role.doubt.empty()) role.doubt = unregistered_text(id, node);
    }
  }
  return roles;
}

}  // namespace mstore::graph
