#pragma once

#include "mstore/graph.hpp"
#include "mstore/value.hpp"

// A graph as plain values, exactly: JSON would upgrade it, and could run custom operators' factories.
namespace mstore::facade {

/// A dict of nodes, heads and attrs. Each attribute is a pair of a type and a value.
Value pack_graph(const Graph& graph);
/// In a node, only `op` and `name` are required.
Graph unpack_graph(const Value& packed);

/// Without its subgraphs.
Dict pack_node(const GraphNode& node);
Value pack_entries(const std::vector<GraphEntry>& entries);
Value attribute_value(const GraphAttribute& attribute);
std::uint32_t unpack_index(const Value& value, std::string_view name);

}  // namespace mstore::facade
