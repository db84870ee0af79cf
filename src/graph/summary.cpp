#include <set>
#include <unordered_set>

#include "base/text.hpp"
#include "graph/operator_table.hpp"

namespace mstore {
namespace {

void count_nodes(const Graph& scope, GraphSummary& summary, std::set<std::string>& custom) {
  for (const GraphNode& node : scope.nodes()) {
    ++summary.nodes;
    if (!node.is_variable()) ++summary.operators[node.op];
    if (graph::is_amp_cast(node)) ++summary.casts;
    if (node.is_custom()) custom.insert(graph::attribute_of(node, "op_type"));
    for (const Graph& subgraph : node.subgraphs) count_nodes(subgraph, summary, custom);
  }
}

}  // namespace

GraphSummary Graph::summary(const std::vector<std::string>& parameters) const {
  GraphSummary made;
  std::set<std::string> custom;
  count_nodes(*this, made, custom);
  made.custom_operators.assign(custom.begin(), custom.end());
  std::unordered_set<std::string> fed;
  for (const std::string& tensor : parameters) {
    const std::string name = graph::variable_name(tensor);
    fed.insert(name);
    // A sparse parameter is known only by its parts.
    if (name.ends_with("/indices")) fed.insert(name.substr(0, name.rfind('/')));
  }
  for (const GraphNode& node : nodes()) {
    if (node.is_variable() && fed.insert(node.name).second) made.inputs.push_back(node.name);
  }
  for (const GraphEntry& head : heads())
    made.outputs.push_back(cat(nodes()[head.node].name, head.output > 0 ? cat(":", head.output) : ""));
  return made;
}

}  // namespace mstore
