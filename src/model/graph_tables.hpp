#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph_generated.h"
#include "mstore/graph.hpp"

// A graph as the tables of `schema/graph.fbs`.
namespace mstore {

struct Description;

struct GraphTables {
  std::span<const fb::GraphScope> scopes;
  std::span<const fb::GraphAttr> attrs;
  std::span<const fb::GraphNode> nodes;
  std::span<const fb::GraphEntry> entries;
  std::span<const std::uint32_t> control_deps;
  std::span<const std::int64_t> integers;
  std::span<const std::uint32_t> strings;
  std::string_view text;

  /// The model has no graph.
  bool empty() const { return scopes.empty(); }
  std::uint64_t size_bytes() const;
};

class GraphEncoder {
 public:
  void add(const Graph& graph);
  /// Valid while the encoder lives.
  GraphTables tables() const;

 private:
  void add_attribute(const GraphAttribute& attribute);
  void add_entries(const std::vector<GraphEntry>& entries);
  void add_string(const std::string& text);

  std::vector<fb::GraphScope> scopes_;
  std::vector<fb::GraphAttr> attrs_;
  std::vector<fb::GraphNode> nodes_;
  std::vector<fb::GraphEntry> entries_;
  std::vector<std::uint32_t> control_deps_;
  std::vector<std::int64_t> integers_;
  std::vector<std::uint32_t> strings_;
  std::string text_;
};

/// The description must have a graph. Throws `CorruptError` if its tables are not one.
Graph decode_graph(const Description& description);

}  // namespace mstore
