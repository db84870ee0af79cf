#pragma once

#include "formats/bigdl/messages.hpp"
#include "mstore/graph.hpp"

namespace mstore::bigdl {

/// The flow of data between layers whose tensors have been collected. Throws `ArgumentError` for a loop,
/// or an edge from a layer that is not there.
Graph graph_of(const Layer& root);

}  // namespace mstore::bigdl
