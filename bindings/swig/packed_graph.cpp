#include "packed_graph.hpp"

#include <array>

#include "api/plain.hpp"
#include "options.hpp"

namespace mstore::facade {
namespace {

constexpr std::array attribute_types = {"int", "str", "list_int", "list_str"};

std::span<const Value> optional_items(const Value& value, std::string_view name) {
  if (value.is_none()) return {};
  return items_of(value) != nullptr ? *items_of(value) : Options::typed<List>(value, name, "a list").items;
}

std::span<const Member> optional_members(const Value& value, std::string_view name) {
  if (value.is_none()) return {};
  return Options::typed<Dict>(value, name, "a dict").members;
}

std::vector<GraphEntry> unpack_entries(const Value& value, std::string_view name) {
  std::vector<GraphEntry> entries;
  for (const Value& entry : optional_items(value, name)) {
    const std::span<const Value> items = optional_items(entry, "entry");
    if (items.size() != 2 && items.size() != 3)
      throw ArgumentError(cat("each of ", quote(name), " must be (node, output) or (node, output, version)"));
    entries.push_back({unpack_index(items[0], "node"), unpack_index(items[1], "output"),
                       items.size() == 3 ? unpack_index(items[2], "version") : 0});
  }
  return entries;
}

GraphAttribute unpack_attribute(const std::string& name, const Value& pair) {
  const auto& type = pair[0].as<std::string>();
  const auto integer = [&](const Value& value) {
    return Options::typed<std::int64_t>(value, name, "a whole number");
  };
  if (type == "int") return integer(pair[1]);
  if (type == "str") return Options::text(pair[1], name);
  if (type == "list_str") return Options::strings(pair[1], name);
  std::vector<std::int64_t> numbers;
  for (const Value& item : optional_items(pair[1], name)) numbers.push_back(integer(item));
  return numbers;
}

GraphNode node_from(const Options& fields) {
  GraphNode node{.op = Options::text(fields["op"], "op"),
                 .name = Options::text(fields["name"], "name"),
                 .inputs = unpack_entries(fields["inputs"], "inputs"),
                 .outputs = fields["outputs"].is_none() ? 0 : unpack_index(fields["outputs"], "outputs")};
  for (const auto& [key, value] : optional_members(fields["attrs"], "attrs"))
    node.attrs[key_text(key)] = Options::text(value, key_text(key));
  for (const Value& id : optional_items(fields["control_deps"], "control_deps"))
    node.control_deps.push_back(unpack_index(id, "control_deps"));
  for (const Value& subgraph : optional_items(fields["subgraphs"], "subgraphs"))
    node.subgraphs.push_back(unpack_graph(subgraph));
  return node;
}

Graph graph_from(const Options& fields) {
  std::vector<GraphNode> nodes;
  for (const Value& node : optional_items(fields["nodes"], "nodes"))
    nodes.push_back(Options::read(node, node_from));
  GraphAttributes attrs;
  for (const auto& [key, pair] : optional_members(fields["attrs"], "attrs"))
    attrs[key_text(key)] = unpack_attribute(key_text(key), pair);
  return {std::move(nodes), unpack_entries(fields["heads"], "heads"), std::move(attrs)};
}

}  // namespace

std::uint32_t unpack_index(const Value& value, std::string_view name) {
  const std::int64_t number = Options::typed<std::int64_t>(value, name, "a whole number");
  if (number < 0 || number > UINT32_MAX) throw ArgumentError(cat(quote(name), " cannot be ", number));
  return static_cast<std::uint32_t>(number);
}

Value pack_entries(const std::vector<GraphEntry>& entries) {
  List list;
  for (const GraphEntry& entry : entries)
    list.items.emplace_back(Tuple{{entry.node, entry.output, entry.version}});
  return list;
}

Value attribute_value(const GraphAttribute& attribute) {
  return std::visit([](const auto& held) { return plain(held); }, attribute);
}

Dict pack_node(const GraphNode& node) {
  Dict fields{{"op", node.op}, {"name", node.name}, {"outputs", node.outputs}};
  fields.append("attrs", plain(node.attrs));
  fields.append("inputs", pack_entries(node.inputs));
  fields.append("control_deps", plain(node.control_deps));
  return fields;
}

Value pack_graph(const Graph& graph) {
  List nodes;
  for (const GraphNode& node : graph.nodes()) {
    List subgraphs;
    for (const Graph& subgraph : node.subgraphs) subgraphs.items.push_back(pack_graph(subgraph));
    nodes.items.emplace_back(pack_node(node)).as<Dict>().append("subgraphs", std::move(subgraphs));
  }
  Dict attrs;
  for (const auto& [name, attribute] : graph.attrs())
    attrs.append(name, Tuple{{attribute_types.at(attribute.index()), attribute_value(attribute)}});
  Dict packed{{"heads", pack_entries(graph.heads())}, {"attrs", attrs}};
  packed.append("nodes", std::move(nodes));
  return packed;
}

Graph unpack_graph(const Value& packed) {
  Options::typed<Dict>(packed, "graph", "a Graph");
  return Options::read(packed, graph_from);
}

}  // namespace mstore::facade
