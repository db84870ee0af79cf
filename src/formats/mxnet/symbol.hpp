#pragma once

#include <string>

#include "formats/io/input.hpp"
#include "mstore/graph.hpp"

// The symbol JSON.
namespace mstore::mxnet {

/// Also upgrades, as far as that needs no registered operator.
Graph read_symbol(const InputFile& input);

/// The graph that every way of serialising writes.
Graph graph_to_write(const Graph& graph, bool remove_amp_cast);
/// In MXNet's own layout, byte for byte.
std::string symbol_text(const Graph& graph);

}  // namespace mstore::mxnet
