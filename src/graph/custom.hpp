#pragma once

#include <cstddef>
#include <memory>

#include "graph/operator_table.hpp"
#include "mstore/ops.hpp"

namespace mstore::graph {

/// A new instance for a Custom node, or null if its `op_type` is not registered.
std::shared_ptr<ops::Operator> try_create(const GraphNode& node);

/// Says which operator is not registered, and which node needs it.
std::string unregistered_text(std::size_t index, const GraphNode& node);

Signature signature_of(const ops::Operator& instance);

}  // namespace mstore::graph
