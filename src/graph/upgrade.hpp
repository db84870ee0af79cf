#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "mstore/graph.hpp"

// MXNet's passes for graphs from its older releases.
namespace mstore::graph {

inline const std::string& version_key = *new std::string("mxnet_version");
/// 1.9.1, whose passes these are.
inline constexpr std::int64_t current_version = 10901;
/// What JSON that has no version is.
inline constexpr std::int64_t unstamped_version = 800;

std::optional<std::int64_t> integer_attribute(const Graph& graph, const std::string& key);

/// Opening a file ignores the registered operators, so that the file alone decides its id.
enum class Registrations : std::uint8_t { ignore, use };

/// Runs the passes that `version` needs, and counts the outputs of Custom nodes. If a pass needs an operator
/// that it does not know, the graph keeps its old version, so that a later upgrade finishes the work.
Graph upgrade(const Graph& graph, std::int64_t version, Registrations registrations);

/// Finishes whatever an upgrade left for want of a registration, as far as it now can.
Graph resume_upgrade(const Graph& graph);

}  // namespace mstore::graph
