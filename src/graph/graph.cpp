#include "mstore/graph.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/operator_table.hpp"
#include "mstore/error.hpp"
#include "mstore/limits.hpp"

namespace mstore {

struct Graph::Data {
  std::vector<GraphNode> nodes;
  std::vector<GraphEntry> heads;
  GraphAttributes attrs;
  /// These two count subgraphs.
  std::size_t size = 0;
  std::size_t depth = 0;
};

namespace {

using graph::node_text;

void check_node(std::size_t index, const GraphNode& node) {
  const auto refuse = [&](std::string_view cause) {
    throw ArgumentError(cat(node_text(index, node), cause));
  };
  if (node.op.empty()) refuse(" has no operator; a variable's is 'null'");
  if (node.is_variable() && !node.inputs.empty()) refuse(" is a variable, and has inputs");
  if (node.is_variable() && node.outputs > 1) refuse(" is a variable, and has more than one output");
  if (node.is_custom() && graph::attribute_of(node, "op_type").empty())
    refuse(" is Custom, and has no op_type attribute to name its operator");
  const auto is_text = [](const auto& pair) { return is_utf8(pair.first) && is_utf8(pair.second); };
  if (!is_utf8(node.op) || !is_utf8(node.name) || !std::ranges::all_of(node.attrs, is_text))
    refuse(" has text that is not UTF-8");
}

void check_attribute(const std::string& key, const GraphAttribute& attribute) {
  const auto* text = std::get_if<std::string>(&attribute);
  const auto* texts = std::get_if<std::vector<std::string>>(&attribute);
  if (!is_utf8(key) || (text != nullptr && !is_utf8(*text)) ||
      (texts != nullptr && !std::ranges::all_of(*texts, is_utf8))) {
    throw ArgumentError(cat("the graph's attribute ", quote(key), " has text that is not UTF-8"));
  }
}

/// Checks every index, and gives a count to each node that came without one.
void check_edges(std::vector<GraphNode>& nodes, const std::vector<GraphEntry>& heads) {
  std::vector<std::uint32_t> used(nodes.size());
  const auto check_id = [&](std::uint32_t id, const auto& user) {
    if (id >= nodes.size())
      throw ArgumentError(
          cat(user(), " refers to node ", id, ", and the graph has ", nodes.size(), " nodes"));
  };
  const auto check_entry = [&](const GraphEntry& entry, const auto& user) {
    check_id(entry.node, user);
    const GraphNode& source = nodes[entry.node];
    std::size_t count = source.outputs != 0 ? source.outputs : UINT32_MAX;
    if (source.is_variable()) count = 1;
    if (graph::is_amp_cast(source))
      count = std::min(source.op == "amp_cast" ? 1 : count, source.inputs.size());
    if (entry.output >= count) {
      throw ArgumentError(cat(user(), " uses output ", entry.output, " of ", node_text(entry.node, source),
                              ", which has ", count));
    }
    used[entry.node] = std::max(used[entry.node], entry.output + 1);
  };
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const auto user = [&] { return node_text(i, nodes[i]); };
    for (const GraphEntry& input : nodes[i].inputs) check_entry(input, user);
    for (const std::uint32_t id : nodes[i].control_deps) check_id(id, user);
  }
  for (std::size_t i = 0; i < heads.size(); ++i) check_entry(heads[i], [&] { return cat("head ", i); });
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].outputs == 0 && !nodes[i].is_custom())
      nodes[i].outputs = std::max(graph::builtin_outputs(nodes[i]), used[i]);
  }
}

/// The nodes that the heads need, in post-order. A cycle is refused wherever it lies.
std::vector<std::uint32_t> post_order(const std::vector<GraphNode>& nodes,
                                      const std::vector<GraphEntry>& heads) {
  enum class Visit : std::uint8_t { never, open, done };
  std::vector<Visit> visits(nodes.size(), Visit::never);
  std::vector<std::uint32_t> order;
  // Unrolled recurrent networks are far deeper than the call stack.
  std::vector<std::pair<std::uint32_t, std::size_t>> stack;
  const auto enter = [&](std::uint32_t id) {
    if (visits[id] == Visit::open)
      throw ArgumentError(cat(node_text(id, nodes[id]), " depends on itself, through a cycle"));
    if (visits[id] == Visit::done) return;
    visits[id] = Visit::open;
    stack.emplace_back(id, 0);
  };
  const auto walk = [&](std::uint32_t root) {
    for (enter(root); !stack.empty();) {
      const std::uint32_t id = stack.back().first;
      const std::size_t next = stack.back().second++;
      const GraphNode& node = nodes[id];
      if (next < node.inputs.size()) {
        enter(node.inputs[next].node);
      } else if (next - node.inputs.size() < node.control_deps.size()) {
        enter(node.control_deps[next - node.inputs.size()]);
      } else {
        visits[id] = Visit::done;
        order.push_back(id);
        stack.pop_back();
      }
    }
  };
  for (const GraphEntry& head : heads) walk(head.node);
  const std::size_t needed = order.size();
  for (std::uint32_t id = 0; id < nodes.size(); ++id) walk(id);
  order.resize(needed);
  return order;
}

}  // namespace

Graph::Graph(std::vector<GraphNode> nodes, std::vector<GraphEntry> heads, GraphAttributes attrs) {
  auto data = std::make_shared<Data>();
  const auto check_size = [](std::size_t size) {
    if (size > limits::graph_nodes)
      throw UnsupportedError(cat("the graph passes the limit of ", limits::graph_nodes, " nodes"));
  };
  check_size(nodes.size());
  for (std::size_t i = 0; i < nodes.size(); ++i) check_node(i, nodes[i]);
  for (const auto& [key, attribute] : attrs) check_attribute(key, attribute);
  check_edges(nodes, heads);

  std::vector<std::uint32_t> new_ids(nodes.size());
  const std::vector<std::uint32_t> order = post_order(nodes, heads);
  data->nodes.reserve(order.size());
  for (const std::uint32_t id : order) {
    new_ids[id] = static_cast<std::uint32_t>(data->nodes.size());
    GraphNode& node = data->nodes.emplace_back(std::move(nodes[id]));
    for (GraphEntry& input : node.inputs) input.node = new_ids[input.node];
    for (std::uint32_t& dependency : node.control_deps) dependency = new_ids[dependency];
    ++data->size;
    for (const Graph& subgraph : node.subgraphs) {
      data->size += std::max<std::size_t>(subgraph.data_->size, 1);
      data->depth = std::max(data->depth, subgraph.data_->depth + 1);
    }
  }
  check_size(data->size);
  if (data->depth > limits::subgraph_depth)
    throw UnsupportedError(cat("subgraphs are nested deeper than the limit of ", limits::subgraph_depth));
  for (GraphEntry& head : heads) head.node = new_ids[head.node];
  data->heads = std::move(heads);
  data->attrs = std::move(attrs);
  data_ = std::move(data);
}

const std::vector<GraphNode>& Graph::nodes() const {
  return data_->nodes;
}

const std::vector<GraphEntry>& Graph::heads() const {
  return data_->heads;
}

const GraphAttributes& Graph::attrs() const {
  return data_->attrs;
}

Graph Graph::without_amp_cast() const {
  if (std::ranges::none_of(nodes(), graph::is_amp_cast)) return *this;
  std::vector<GraphNode> copy = nodes();
  // A cast's own inputs are rewritten before its users are, so chains collapse in one sweep.
  for (GraphNode& node : copy) {
    for (GraphEntry& input : node.inputs) {
      if (graph::is_amp_cast(copy[input.node])) input = copy[input.node].inputs[input.output];
    }
  }
  return {std::move(copy), heads(), attrs()};
}

bool Graph::operator==(const Graph& other) const {
  return data_ == other.data_ ||
         (heads() == other.heads() && attrs() == other.attrs() && nodes() == other.nodes());
}

}  // namespace mstore
