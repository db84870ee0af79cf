#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "mstore/export.hpp"

namespace mstore {

namespace ops {
class Operator;
}
class Graph;

/// The one default of every call that serialises a graph.
inline constexpr bool remove_amp_cast_by_default = true;

/// One output of one node.
struct GraphEntry {
  std::uint32_t node = 0;
  std::uint32_t output = 0;
  /// How many times a variable has been updated in place so far.
  std::uint32_t version = 0;

  bool operator==(const GraphEntry&) const = default;
};

struct GraphNode {
  /// "null" is a variable: an input or a parameter.
  std::string op = "null";
  /// Need not be unique. Parameters bind to variables by name.
  std::string name;
  std::map<std::string, std::string> attrs;
  std::vector<GraphEntry> inputs;
  /// Nodes that must run first.
  std::vector<std::uint32_t> control_deps;
  std::vector<Graph> subgraphs;
  /// Hidden ones included. 0 has `Graph` work it out, and stays only on a Custom node.
  std::uint32_t outputs = 0;

  bool is_variable() const { return op == "null"; }
  bool is_custom() const { return op == "Custom"; }
  bool operator==(const GraphNode&) const = default;
};

using GraphAttribute =
    std::variant<std::int64_t, std::string, std::vector<std::int64_t>, std::vector<std::string>>;
using GraphAttributes = std::map<std::string, GraphAttribute>;

/// Counts include subgraphs.
struct GraphSummary {
  std::uint64_t nodes = 0;
  /// Variables that no parameter feeds.
  std::vector<std::string> inputs;
  /// A node's name, with `:k` for an output other than its first.
  std::vector<std::string> outputs;
  std::map<std::string, std::uint64_t> operators;
  /// `amp_cast` and `amp_multicast` nodes.
  std::uint64_t casts = 0;
  /// The `op_type`s that a runtime must have registered, sorted.
  std::vector<std::string> custom_operators;
};

/// An immutable computation graph. Copies share it, and every call is thread-safe.
class MSTORE_API Graph {
 public:
  /// Takes nodes in any order and numbers them afresh, depth first from the heads, so that equal graphs
  /// compare equal. Nodes that no head needs are dropped. A cycle or a bad index is an `ArgumentError`
  /// that names the node.
  Graph(std::vector<GraphNode> nodes, std::vector<GraphEntry> heads, GraphAttributes attrs = {});

  /// Reads MXNet's symbol JSON of any version, and upgrades an old one. Throws `FormatError`.
  static Graph from_json(std::string_view text);
  static Graph load(const std::filesystem::path& path);
  std::string to_json(bool remove_amp_cast = remove_amp_cast_by_default) const;
  /// Writes what `to_json` returns. The file appears whole or not at all.
  void save(const std::filesystem::path& path, bool remove_amp_cast = remove_amp_cast_by_default) const;
  /// For Graphviz.
  std::string to_dot() const;

  /// An input always comes before its users.
  const std::vector<GraphNode>& nodes() const;
  const std::vector<GraphEntry>& heads() const;
  const GraphAttributes& attrs() const;
  /// `parameters` are tensor names, with or without `arg:` and `aux:`.
  GraphSummary summary(const std::vector<std::string>& parameters = {}) const;

  /// A copy whose nodes bypass `amp_cast` and `amp_multicast`. Casts that are heads or control
  /// dependencies, or lie in subgraphs, stay.
  Graph without_amp_cast() const;
  /// A new instance for each Custom node, by node index; a subgraph gives its own. Throws `NotFoundError`
  /// if an `op_type` is not registered.
  std::map<std::uint32_t, std::shared_ptr<ops::Operator>> instantiate() const;

  bool operator==(const Graph& other) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace mstore
