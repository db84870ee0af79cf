#include "model/graph_tables.hpp"

#include "base/text.hpp"
#include "model/description.hpp"
#include "mstore/limits.hpp"

namespace mstore {
namespace {

template <typename Items>
std::uint32_t count_of(const Items& items) {
  if (items.size() > UINT32_MAX) throw UnsupportedError("the graph is too large for one manifest; split it");
  return static_cast<std::uint32_t>(items.size());
}

class GraphDecoder {
 public:
  explicit GraphDecoder(const Description& description)
      : description_(description), rest_(description.graph) {}

  Graph whole() {
    Graph graph = scope(0);
    if (rest_.size_bytes() != 0) description_.damaged("its graph has records that nothing uses");
    return graph;
  }

 private:
  template <typename T>
  std::span<const T> take(std::span<const T>& from, std::size_t count) const {
    if (count > from.size()) description_.damaged("its graph ends early");
    return std::exchange(from, from.subspan(count)).first(count);
  }

  std::string string() {
    const std::uint32_t length = take(rest_.strings, 1)[0];
    if (length > rest_.text.size()) description_.damaged("its graph's text ends early");
    return std::string(std::exchange(rest_.text, rest_.text.substr(length)).substr(0, length));
  }

  std::vector<GraphEntry> entries(std::uint32_t count) {
    std::vector<GraphEntry> all;
    for (const fb::GraphEntry& entry : take(rest_.entries, count))
      all.push_back({entry.node(), entry.output(), entry.version()});
    return all;
  }

  GraphAttribute attribute() {
    const fb::GraphAttr& record = take(rest_.attrs, 1)[0];
    if (record.kind() == fb::GraphAttrKind::Int && record.items() == 1) return take(rest_.integers, 1)[0];
    if (record.kind() == fb::GraphAttrKind::Str && record.items() == 1) return string();
    if (record.kind() == fb::GraphAttrKind::ListInt) {
      const auto items = take(rest_.integers, record.items());
      return std::vector(items.begin(), items.end());
    }
    if (record.kind() != fb::GraphAttrKind::ListStr) description_.damaged("its graph has a bad attribute");
    std::vector<std::string> items;
    while (items.size() < record.items()) items.push_back(string());
    return items;
  }

  GraphNode node(std::size_t depth) {
    const fb::GraphNode& record = take(rest_.nodes, 1)[0];
    GraphNode read{.op = string(), .name = string(), .outputs = record.outputs()};
    for (std::uint32_t i = 0; i < record.attrs(); ++i) {
      std::string key = string();
      read.attrs.emplace(std::move(key), string());
    }
    read.inputs = entries(record.inputs());
    const auto control_deps = take(rest_.control_deps, record.control_deps());
    read.control_deps.assign(control_deps.begin(), control_deps.end());
    while (read.subgraphs.size() < record.subgraphs()) read.subgraphs.push_back(scope(depth + 1));
    return read;
  }

  Graph scope(std::size_t depth) {
    if (depth > limits::subgraph_depth) description_.damaged("its subgraphs are nested too deeply");
    const fb::GraphScope& record = take(rest_.scopes, 1)[0];
    GraphAttributes attrs;
    for (std::uint32_t i = 0; i < record.attrs(); ++i) {
      std::string key = string();
      attrs.emplace(std::move(key), attribute());
    }
    std::vector<GraphNode> nodes;
    while (nodes.size() < record.nodes()) nodes.push_back(node(depth));
    try {
      return {std::move(nodes), entries(record.heads()), std::move(attrs)};
    } catch (const ArgumentError& error) {
      description_.damaged(cat("in its graph, ", error.what()));
    }
  }

  const Description& description_;
  GraphTables rest_;
};

}  // namespace

std::uint64_t GraphTables::size_bytes() const {
  return scopes.size_bytes() + attrs.size_bytes() + nodes.size_bytes() + entries.size_bytes() +
         control_deps.size_bytes() + integers.size_bytes() + strings.size_bytes() + text.size();
}

void GraphEncoder::add(const Graph& graph) {
  scopes_.emplace_back(count_of(graph.attrs()), count_of(graph.nodes()), count_of(graph.heads()));
  for (const auto& [key, attribute] : graph.attrs()) {
    add_string(key);
    add_attribute(attribute);
  }
  for (const GraphNode& node : graph.nodes()) {
    nodes_.emplace_back(node.outputs, count_of(node.attrs), count_of(node.inputs),
                        count_of(node.control_deps), count_of(node.subgraphs));
    add_string(node.op);
    add_string(node.name);
    for (const auto& [key, value] : node.attrs) {
      add_string(key);
      add_string(value);
    }
    add_entries(node.inputs);
    control_deps_.insert(control_deps_.end(), node.control_deps.begin(), node.control_deps.end());
    for (const Graph& subgraph : node.subgraphs) add(subgraph);
  }
  add_entries(graph.heads());
}

void GraphEncoder::add_attribute(const GraphAttribute& attribute) {
  if (const auto* number = std::get_if<std::int64_t>(&attribute)) {
    attrs_.emplace_back(fb::GraphAttrKind::Int, 1);
    integers_.push_back(*number);
  } else if (const auto* text = std::get_if<std::string>(&attribute)) {
    attrs_.emplace_back(fb::GraphAttrKind::Str, 1);
    add_string(*text);
  } else if (const auto* numbers = std::get_if<std::vector<std::int64_t>>(&attribute)) {
    attrs_.emplace_back(fb::GraphAttrKind::ListInt, count_of(*numbers));
    integers_.insert(integers_.end(), numbers->begin(), numbers->end());
  } else {
    const auto& texts = std::get<std::vector<std::string>>(attribute);
    attrs_.emplace_back(fb::GraphAttrKind::ListStr, count_of(texts));
    for (const std::string& item : texts) add_string(item);
  }
}

void GraphEncoder::add_entries(const std::vector<GraphEntry>& entries) {
  for (const GraphEntry& entry : entries) entries_.emplace_back(entry.node, entry.output, entry.version);
}

void GraphEncoder::add_string(const std::string& text) {
  if (text.size() > limits::text_bytes - text_.size())
    throw UnsupportedError(cat("the graph's text passes the limit of ", limits::text_bytes, " bytes"));
  strings_.push_back(count_of(text));
  text_ += text;
}

GraphTables GraphEncoder::tables() const {
  return {scopes_, attrs_, nodes_, entries_, control_deps_, integers_, strings_, text_};
}

Graph decode_graph(const Description& description) {
  return GraphDecoder(description).whole();
}

}  // namespace mstore
