#include "graph/upgrade.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "graph/custom.hpp"
#include "mstore/error.hpp"

namespace mstore::graph {
namespace {

/// The first versions that list auxiliary states, that record default initialisers, and that give
/// `axis=-1` today's meaning.
constexpr std::int64_t lists_states = 900;
constexpr std::int64_t has_initializers = 904;
constexpr std::int64_t has_last_axis = 905;

constexpr std::array<std::string_view, 5> hidden_words = {"ctx_group", "lr_mult", "wd_mult",
                                                          "force_mirroring", "mirror_stage"};

class Upgrade {
 public:
  Upgrade(const Graph& graph, std::int64_t version, Registrations registrations)
      : graph_(graph), version_(version), registrations_(registrations), nodes_(graph.nodes()) {}

  Graph run() {
    for (std::size_t id = 0; id < graph_.nodes().size(); ++id) upgrade_node(id);
    // Only now, since a variable that several operators share takes every rename first.
    if (version_ < has_initializers)
      std::ranges::for_each(nodes_, [&](auto& node) { add_initializers(node); });
    GraphAttributes attrs = graph_.attrs();
    attrs[version_key] = version_ < has_last_axis && !unfinished_ ? current_version : version_;
    return {std::move(nodes_), graph_.heads(), std::move(attrs)};
  }

 private:
  void upgrade_node(std::size_t id) {
    GraphNode& node = nodes_[id];
    const bool renames = version_ < current_version;
    if (renames) rename_hidden_keys(node);
    const bool moves = renames && has_input_keys(node);
    Signature signature = builtin_signature(node);
    if (node.is_custom() && (moves || node.outputs == 0 || version_ < lists_states)) {
      if (const auto instance = registrations_ == Registrations::use ? try_create(node) : nullptr) {
        signature = signature_of(*instance);
        if (node.outputs == 0) node.outputs = static_cast<std::uint32_t>(instance->list_outputs().size());
      } else {
        unfinished_ |= moves || version_ < lists_states;
      }
    }
    if (moves) move_input_keys(node, signature);
    if (version_ < has_last_axis && (node.op == "argmin" || node.op == "argmax") &&
        attribute_of(node, "axis") == "-1") {
      node.attrs.erase("axis");
    }
    if (version_ < lists_states) add_missing_inputs(id, signature);
  }

  static void rename_hidden_keys(GraphNode& node) {
    for (const std::string_view word : hidden_words) {
      if (auto old = node.attrs.extract(std::string(word))) node.attrs[cat("__", word, "__")] = old.mapped();
    }
  }

  static bool has_input_keys(const GraphNode& node) {
    return std::ranges::any_of(node.attrs, [](const auto& attribute) {
      return std::ranges::any_of(hidden_words, [&](auto word) { return attribute.first.ends_with(word); });
    });
  }

  /// An operator's `weight_lr_mult` becomes its weight's `__lr_mult__`.
  void move_input_keys(GraphNode& node, const Signature& signature) {
    std::erase_if(node.attrs, [&](const auto& attribute) {
      const std::string& key = attribute.first;
      for (const std::string_view word : hidden_words) {
        if (key.size() < word.size() + 2 || !key.ends_with(word)) continue;
        const auto named = std::ranges::find(signature.inputs, key.substr(0, key.size() - word.size() - 1));
        if (named == signature.inputs.end()) return false;
        GraphNode* variable = variable_at(node, static_cast<std::size_t>(named - signature.inputs.begin()));
        if (variable != nullptr) variable->attrs[cat("__", word, "__")] = attribute.second;
        return variable != nullptr;
      }
      return false;
    });
  }

  void add_missing_inputs(std::size_t id, const Signature& signature) {
    for (std::size_t i = nodes_[id].inputs.size(); i < signature.inputs.size(); ++i) {
      GraphNode& node = nodes_[id];
      GraphNode variable{.name = cat(node.name, node.name.empty() ? "" : "_", signature.inputs[i]),
                         .attrs = node.attrs};
      node.inputs.push_back({static_cast<std::uint32_t>(nodes_.size())});
      nodes_.push_back(std::move(variable));
    }
  }

  void add_initializers(const GraphNode& node) {
    const auto set = [&](std::size_t position, const char* initializer) {
      if (GraphNode* variable = variable_at(node, position)) variable->attrs.emplace("__init__", initializer);
    };
    if (is_batch_norm(node)) {
      set(3, R"(["zero", {}])");
      set(4, R"(["one", {}])");
    }
    if (node.op == "IdentityAttachKLSparseReg") set(1, R"(["zero", {}])");
    if (node.op == "LeakyReLU") set(1, R"(["Constant", {"value": 0.25}])");
    if (node.op == "UpSampling") set(1, R"(["bilinear", {}])");
  }

  GraphNode* variable_at(const GraphNode& node, std::size_t position) {
    if (position >= node.inputs.size()) return nullptr;
    GraphNode& input = nodes_[node.inputs[position].node];
    return input.is_variable() ? &input : nullptr;
  }

  const Graph& graph_;
  const std::int64_t version_;
  const Registrations registrations_;
  std::vector<GraphNode> nodes_;
  bool unfinished_ = false;
};

}  // namespace

std::optional<std::int64_t> integer_attribute(const Graph& graph, const std::string& key) {
  const auto found = graph.attrs().find(key);
  if (found == graph.attrs().end()) return {};
  if (const auto* number = std::get_if<std::int64_t>(&found->second)) return *number;
  throw ArgumentError(cat("the graph's attribute ", quote(key), " must be an int"));
}

Graph upgrade(const Graph& graph, std::int64_t version, Registrations registrations) {
  return Upgrade(graph, version, registrations).run();
}

Graph resume_upgrade(const Graph& graph) {
  const std::optional<std::int64_t> version = integer_attribute(graph, version_key);
  const bool finished = version >= has_last_axis &&
                        std::ranges::all_of(graph.nodes(), [](const auto& node) { return node.outputs > 0; });
  return finished ? graph : upgrade(graph, version.value_or(current_version), Registrations::use);
}

}  // namespace mstore::graph
