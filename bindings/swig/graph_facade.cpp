#include "graph_facade.hpp"

#include "api/plain.hpp"
#include "formats/mxnet/matching.hpp"
#include "options.hpp"
#include "packed_graph.hpp"

namespace mstore::facade {
namespace {

class ScriptOperator final : public ops::Operator {
 public:
  ScriptOperator(std::string name, std::shared_ptr<const ScriptObject> object)
      : name_(std::move(name)), object_(std::move(object)) {}

  std::vector<std::string> list_arguments() const override { return ask("list_arguments"); }
  std::vector<std::string> list_outputs() const override { return ask("list_outputs"); }
  std::vector<std::string> list_auxiliary_states() const override { return ask("list_auxiliary_states"); }
  const ScriptObject* object() const { return object_.get(); }

 private:
  std::vector<std::string> ask(const std::string& method) const {
    const Value names = object_->call_method(method);
    if (items_of(names) == nullptr) {
      throw ArgumentError(
          cat(method, " of ", quote(name_), " must return a list of names, not ", names.type_name()));
    }
    return Options::strings(names, cat("each name from ", method, " of ", name_));
  }

  std::string name_;
  std::shared_ptr<const ScriptObject> object_;
};

bool removes_casts(const Options& given) {
  return given.flag("remove_amp_cast", remove_amp_cast_by_default);
}

std::optional<std::filesystem::path> optional_path(const Options& options, const std::string& name) {
  if (const auto* bytes = options[name].get_if<Bytes>()) return bytes->view();
  return options.string(name);
}

mxnet::ExportOptions for_exporting(const Options& given) {
  const std::int64_t epoch =
      given["epoch"].is_none() ? 0 : Options::typed<std::int64_t>(given["epoch"], "epoch", "a whole number");
  if (epoch < 0) throw ArgumentError("'epoch' must not be negative");
  return {static_cast<std::uint64_t>(epoch), optional_path(given, "symbol_path"),
          optional_path(given, "params_path"), removes_casts(given), given.flag("deduplicate")};
}

mxnet::MatchOptions for_matching(const Options& given) {
  return {given.flag("allow_missing"), given.flag("ignore_extra")};
}

}  // namespace

std::string GraphHandle::to_json(const Value& options) const {
  return graph.to_json(Options::read(options, removes_casts));
}

void GraphHandle::save(const Path& path, const Value& options) const {
  graph.save(path.bytes, Options::read(options, removes_casts));
}

std::string GraphHandle::to_dot() const {
  return graph.to_dot();
}

Value GraphHandle::nodes() const {
  List all;
  for (const GraphNode& node : graph.nodes())
    all.items.emplace_back(pack_node(node)).as<Dict>().append("subgraphs", node.subgraphs.size());
  return all;
}

Value GraphHandle::heads() const {
  return pack_entries(graph.heads());
}

Value GraphHandle::attrs() const {
  Dict all;
  for (const auto& [name, attribute] : graph.attrs()) all.append(name, attribute_value(attribute));
  return all;
}

Value GraphHandle::summary(const Value& parameters) const {
  return plain(graph.summary(Options::strings(parameters, "parameters")));
}

GraphHandle* GraphHandle::subgraph(const Value& node, const Value& index) const {
  const std::uint32_t id = unpack_index(node, "node");
  const std::uint32_t position = unpack_index(index, "index");
  if (id >= graph.nodes().size() || position >= graph.nodes()[id].subgraphs.size())
    throw NotFoundError(cat("the graph has no node ", id, " with a subgraph ", position));
  return new GraphHandle(graph.nodes()[id].subgraphs[position]);
}

GraphHandle* GraphHandle::without_amp_cast() const {
  return new GraphHandle(graph.without_amp_cast());
}

Instances GraphHandle::instantiate() const {
  Instances instances;
  // A binding has its own copy of the library, so every operator in it came from the script.
  for (const auto& [id, instance] : graph.instantiate())
    instances.by_node[id] = {instance, dynamic_cast<const ScriptOperator&>(*instance).object()};
  return instances;
}

Value GraphHandle::equals(const GraphHandle& other) const {
  return graph == other.graph;
}

Value GraphHandle::packed() const {
  return pack_graph(graph);
}

GraphHandle* graph_from_json(const std::string& text) {
  return new GraphHandle(Graph::from_json(text));
}

GraphHandle* graph_from_file(const Path& path) {
  return new GraphHandle(Graph::load(path.bytes));
}

GraphHandle* graph_from_packed(const Value& packed) {
  return new GraphHandle(unpack_graph(packed));
}

GraphHandle* graph_of(const ModelHandle& model) {
  const std::optional<Graph> graph = model.model.graph();
  return graph ? new GraphHandle(*graph) : nullptr;
}

void register_operator(const std::string& name, const Callback& factory, bool replace) {
  const auto create = [name, function = factory.function](const ops::Attributes& attributes) {
    return std::make_unique<ScriptOperator>(name, function->call(plain(attributes)));
  };
  ops::register_operator(name, create, replace);
}

void unregister_operator(const std::string& name) {
  ops::unregister(name);
}

Value operator_names() {
  return plain(ops::names());
}

Value mxnet_export(const ModelHandle& model, const Path& prefix, const Value& options) {
  const auto exporting = Options::read(options, for_exporting);
  model.will_read_all();
  const mxnet::ExportedPaths paths = mxnet::export_model(model.model, prefix.bytes, exporting);
  return Tuple{{paths.symbol_path ? Value(Bytes(paths.symbol_path->string())) : Value(),
                Bytes(paths.params_path.string())}};
}

Tree* mxnet_match(const ModelHandle& model, const Value& parameters, const Value& options) {
  std::vector<mxnet::Parameter> wanted;
  for (const Value& pair : Options::typed<List>(parameters, "parameters", "a list").items)
    wanted.push_back({Options::strings(pair[0], "paths"), Options::strings(pair[1], "flat names")});
  const auto matching = Options::read(options, for_matching);
  model.will_read_all();
  return new Tree{List{mxnet::match_parameters(model.model, wanted, matching)}};
}

}  // namespace mstore::facade
