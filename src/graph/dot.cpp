#include "base/text.hpp"
#include "graph/operator_table.hpp"

namespace mstore {
namespace {

/// For the inside of a quoted label, where Graphviz acts on backslashes and on HTML entities.
std::string label_text(const std::string& text) {
  std::string escaped;
  for (const char c : printable(text)) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
    if (c == '&') escaped += "amp;";
  }
  return escaped;
}

std::string node_look(const GraphNode& node) {
  if (node.is_variable()) return cat("label=\"", label_text(node.name), "\", shape=ellipse");
  const std::string detail = graph::attribute_of(node, node.is_custom()        ? "op_type"
                                                       : node.op == "amp_cast" ? "dtype"
                                                                               : "act_type");
  return cat("label=\"", label_text(node.op), detail.empty() ? "" : " ", label_text(detail), "\\n",
             label_text(node.name), "\", style=filled, fillcolor=",
             node.is_custom()           ? "salmon"
             : graph::is_amp_cast(node) ? "khaki"
                                        : "lightblue");
}

/// Users' names are only ever labels; identifiers are made of numbers.
void draw(const Graph& scope, const std::string& prefix, std::string& out) {
  const auto edge = [&](const GraphEntry& from, const std::string& to) {
    out += cat("  ", prefix, "n", from.node, " -> ", to,
               from.output > 0 ? cat(" [label=\"", from.output, "\"]") : "", ";\n");
  };
  for (std::size_t i = 0; i < scope.nodes().size(); ++i) {
    const GraphNode& node = scope.nodes()[i];
    const std::string id = cat(prefix, "n", i);
    out += cat("  ", id, " [", node_look(node), "];\n");
    for (const GraphEntry& input : node.inputs) edge(input, id);
    for (const std::uint32_t first : node.control_deps)
      out += cat("  ", prefix, "n", first, " -> ", id, " [style=dashed];\n");
    for (std::size_t k = 0; k < node.subgraphs.size(); ++k) {
      out +=
          cat("  subgraph cluster_", id, "_", k, " {\n  label=\"", label_text(node.name), " #", k, "\";\n");
      draw(node.subgraphs[k], cat(id, "_", k, "_"), out);
      out += "  }\n";
    }
  }
  for (std::size_t i = 0; i < scope.heads().size(); ++i) {
    out += cat("  ", prefix, "out", i, " [label=\"output ", i, "\", shape=plaintext];\n");
    edge(scope.heads()[i], cat(prefix, "out", i));
  }
}

}  // namespace

std::string Graph::to_dot() const {
  std::string out = "digraph model {\n  node [shape=box];\n";
  draw(*this, "", out);
  return out + "}\n";
}

}  // namespace mstore
