#include "formats/bigdl/layers.hpp"

#include "base/text.hpp"
#include "mstore/limits.hpp"

namespace mstore::bigdl {
namespace {

/// Several stand for a table.
using Entries = std::vector<GraphEntry>;

const std::vector<std::string>& setting(const Layer& layer, const std::string& name) {
  static const auto& none = *new std::vector<std::string>;
  const auto found = layer.settings.find(name);
  return found != layer.settings.end() ? found->second : none;
}

/// Dissolves the containers whose wiring is known. Any other is one node, with a subgraph for each layer in
/// it.
class Wiring {
 public:
  /// `text_bytes` counts for all the subgraphs together.
  Wiring(const Layer& root, std::uint64_t& text_bytes) : text_bytes_(text_bytes) {
    heads_ = run(root, {add({.name = "input"})});
  }

  Graph finish() && { return {std::move(nodes_), std::move(heads_)}; }

 private:
  /// A long name may be repeated for each of many edges.
  void spend(std::string_view text) {
    constexpr std::uint64_t most = limits::text_bytes / 4;
    if ((text_bytes_ += text.size()) > most)
      throw ArgumentError(cat("its names pass the limit of ", most, " bytes"));
  }

  GraphEntry add(GraphNode node) {
    spend(node.name);
    nodes_.push_back(std::move(node));
    return {static_cast<std::uint32_t>(nodes_.size() - 1)};
  }

  GraphEntry as_one(const Entries& entries, const std::string& name) {
    return entries.size() == 1 ? entries[0] : add({.op = "bigdl.Table", .name = name, .inputs = entries});
  }

  /// Item `index` of a table, counted from 1.
  GraphEntry item(GraphEntry table, const std::string& index, const std::string& name) {
    return add({"bigdl.SelectTable", cat(name, ":", index), {{"dimension", index}}, {table}});
  }

  /// What feeds each of a graph's `count` inputs.
  Entries spread(const Entries& given, std::size_t count, const std::string& name) {
    if (given.size() == count) return given;
    const GraphEntry table = as_one(given, name);
    if (count == 1) return {table};
    Entries items;
    for (std::size_t i = 1; i <= count; ++i) {
      const bool from_outside = table == GraphEntry();
      items.push_back(from_outside ? outside_input(i) : item(table, cat(i), name));
    }
    return items;
  }

  GraphEntry outside_input(std::size_t number) {
    if (number > outside_.size()) outside_.push_back(add({.name = cat("input", number)}));
    return outside_[number - 1];
  }

  Entries run(const Layer& layer, Entries inputs) {
    const bool keras_wrapper = layer.children.size() == 1 && layer.type.find(".keras.") != std::string::npos;
    if (layer.children.empty() || !layer.tensors.empty()) return {whole(layer, std::move(inputs))};
    if (keras_wrapper || layer.class_name() == "Sequential") {
      for (const Layer& child : layer.children) inputs = run(child, std::move(inputs));
      return inputs;
    }
    if (!setting(layer, "outputNames").empty()) return run_graph(layer, inputs);
    if (layer.class_name() != "Concat" && layer.class_name() != "ConcatTable")
      return {whole(layer, std::move(inputs))};
    const GraphEntry shared = as_one(inputs, layer.path);
    Entries branches;
    for (const Layer& child : layer.children) branches.push_back(as_one(run(child, {shared}), child.path));
    return {add(node_for(layer, std::move(branches)))};
  }

  static GraphNode node_for(const Layer& layer, Entries inputs) {
    // The prefix keeps them apart from MXNet's operators of the same names.
    GraphNode node{
        cat("bigdl.", layer.class_name()), layer.path, {{"__class__", layer.type}}, std::move(inputs)};
    for (const auto& [name, items] : layer.settings)
      node.attrs.emplace(name, items.size() == 1 ? items[0] : cat("(", join(items, ", "), ")"));
    return node;
  }

  void add_parameters(const Layer& layer, Entries& inputs) {
    for (const std::string& name : layer.tensor_names) inputs.push_back(add({.name = name}));
    for (const auto* inner : {&layer.children, &layer.held}) {
      for (const Layer& part : *inner) add_parameters(part, inputs);
    }
  }

  GraphEntry whole(const Layer& layer, Entries inputs) {
    add_parameters(layer, inputs);
    GraphNode node = node_for(layer, std::move(inputs));
    for (const auto* inner : {&layer.children, &layer.held}) {
      for (const Layer& part : *inner) node.subgraphs.push_back(Wiring(part, text_bytes_).finish());
    }
    return add(std::move(node));
  }

  /// A graph's layers come in any order.
  Entries run_graph(const Layer& graph, const Entries& inputs) {
    const std::vector<Layer>& layers = graph.children;
    std::map<std::string_view, std::size_t> by_name;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      if (!by_name.emplace(layers[i].name, i).second)
        throw ArgumentError(cat(quote(graph.path), " has two layers named ", quote(layers[i].name)));
    }
    const auto find = [&](const std::string& name) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) throw ArgumentError(cat(quote(graph.path), " has no layer ", quote(name)));
      return found->second;
    };

    std::vector<Entries> fed(layers.size());
    const std::vector<std::string>& input_names = setting(graph, "inputNames");
    const Entries feeds = spread(inputs, input_names.size(), graph.path);
    for (std::size_t i = 0; i < input_names.size(); ++i) fed[find(input_names[i])] = {feeds[i]};

    std::vector<std::vector<std::size_t>> users(layers.size());
    std::vector<std::size_t> waiting(layers.size());
    std::vector<std::size_t> ready;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      for (const std::string& name : layers[i].predecessors) users[find(name)].push_back(i);
      waiting[i] = layers[i].predecessors.size();
      if (waiting[i] == 0) ready.push_back(i);
    }
    std::vector<GraphEntry> results(layers.size());
    for (std::size_t done = 0; done < ready.size(); ++done) {
      const std::size_t i = ready[done];
      const Layer& layer = layers[i];
      for (const std::string& name : layer.predecessors) {
        spend(layer.name);
        const std::vector<std::string>& edge = setting(graph, cat(layer.name, "_edges/", name));
        const GraphEntry result = results[find(name)];
        fed[i].push_back(edge.empty() || edge[0] == "-1" ? result
                                                         : item(result, edge[0], layers[find(name)].path));
      }
      results[i] = as_one(run(layer, std::move(fed[i])), layer.path);
      for (const std::size_t user : users[i]) {
        if (--waiting[user] == 0) ready.push_back(user);
      }
    }
    if (ready.size() < layers.size()) throw ArgumentError(cat(quote(graph.path), " has a loop"));
    Entries outputs;
    for (const std::string& name : setting(graph, "outputNames")) outputs.push_back(results[find(name)]);
    return outputs;
  }

  std::uint64_t& text_bytes_;
  std::vector<GraphNode> nodes_;
  Entries outside_;
  Entries heads_;
};

}  // namespace

Graph graph_of(const Layer& root) {
  std::uint64_t text_bytes = 0;
  return Wiring(root, text_bytes).finish();
}

}  // namespace mstore::bigdl
