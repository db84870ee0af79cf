#pragma once

#include <string>
#include <string_view>

#include "mstore/graph.hpp"

// The symbol JSON.
namespace mstore::mxnet {

/// Also upgrades. `origin` is what a `FormatError` names.
Graph read_symbol(std::string_view text, const std::string& origin);

/// The graph that every way of serialising writes.
Graph graph_to_write(const Graph& graph, bool remove_amp_cast);
/// In MXNet's own layout, byte for byte.
std::string symbol_text(const Graph& graph);

}  // namespace mstore::mxnet
