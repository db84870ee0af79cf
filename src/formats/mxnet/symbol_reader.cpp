#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/io/input.hpp"
#include "formats/io/json.hpp"
#include "formats/mxnet/symbol.hpp"
#include "graph/operator_table.hpp"
#include "graph/upgrade.hpp"
#include "tree/names.hpp"

namespace mstore::mxnet {
namespace {

/// Reads one JSON object, and names it in every `ArgumentError`.
class Fields {
 public:
  Fields(const Value& object, std::string place, std::initializer_list<std::string_view> known)
      : place_(std::move(place)), object_(typed<Dict>(object, "it", "an object")) {
    if (const Value* name = object_.find("name"); name != nullptr && name->get_if<std::string>() != nullptr)
      place_ += cat(" (", quote(name->as<std::string>()), ")");
    for (const Member& member : object_.members) {
      if (std::ranges::count(known, key_text(member.key)) == 0)
        refuse(cat("MXNet has no key ", quote(key_text(member.key)), " here"));
    }
  }

  [[noreturn]] void refuse(const std::string& cause) const { throw ArgumentError(cat(place_, ": ", cause)); }
  const std::string& place() const { return place_; }

  template <typename T>
  const T& typed(const Value& value, std::string_view what, std::string_view expected) const {
    if (const T* held = value.get_if<T>()) return *held;
    refuse(cat(what, " must be ", expected, ", not ", value.type_name()));
  }

  bool has(const std::string& key) const { return object_.find(key) != nullptr; }
  const Value& get(const std::string& key) const {
    if (!has(key)) refuse(cat("the key ", quote(key), " is missing"));
    return *object_.find(key);
  }
  const std::string& text(const std::string& key) const {
    return typed<std::string>(get(key), key, "a string");
  }
  const std::vector<Value>& list(const std::string& key) const {
    return typed<List>(get(key), key, "a list").items;
  }
  std::span<const Value> optional_list(const std::string& key) const {
    return has(key) ? list(key) : std::span<const Value>();
  }
  std::span<const Member> optional_map(const std::string& key) const {
    return has(key) ? typed<Dict>(get(key), key, "an object").members : std::span<const Member>();
  }

  std::uint32_t index(const Value& value, std::string_view key) const {
    const auto* number = value.get_if<std::int64_t>();
    if (number == nullptr)
      refuse(cat(key, " has ", printable(to_json(value).substr(0, 40)), " in place of a whole number"));
    if (*number < 0 || *number > UINT32_MAX)
      refuse(cat("the index ", *number, " in ", key, " is out of range"));
    return static_cast<std::uint32_t>(*number);
  }

  std::vector<GraphEntry> entries(const std::string& key) const {
    std::vector<GraphEntry> all;
    for (const Value& entry : list(key)) {
      const std::vector<Value>& items = typed<List>(entry, "an entry", "a list").items;
      if (items.size() != 2 && items.size() != 3)
        refuse(cat("an entry of ", key, " must be [node, output] or [node, output, version]"));
      all.push_back(
          {index(items[0], key), index(items[1], key), items.size() == 3 ? index(items[2], key) : 0});
    }
    return all;
  }

 private:
  std::string place_;
  const Dict& object_;
};

Graph read_scope(const Value& object, const std::string& owner, std::size_t& unused);

GraphNode read_node(const Value& object, std::string place, std::size_t& unused) {
  const Fields fields(
      object, std::move(place),
      {"op", "name", "inputs", "attrs", "attr", "param", "backward_source_id", "control_deps", "subgraphs"});
  GraphNode node{.op = fields.text("op"), .name = fields.text("name"), .inputs = fields.entries("inputs")};
  for (const char* key : {"param", "attr", "attrs"}) {
    for (const auto& [name, value] : fields.optional_map(key)) {
      if (value.get_if<std::string>() == nullptr)
        fields.refuse(
            cat("the attribute ", quote(key_text(name)), " must be a string, not ", value.type_name()));
      node.attrs[key_text(name)] = value.as<std::string>();
    }
  }
  for (const Value& id : fields.optional_list("control_deps"))
    node.control_deps.push_back(fields.index(id, "control_deps"));
  for (const Value& subgraph : fields.optional_list("subgraphs")) {
    node.subgraphs.push_back(read_scope(
        subgraph, cat("in subgraph ", node.subgraphs.size(), " of ", fields.place(), ", "), unused));
  }
  return node;
}

template <typename T>
std::vector<T> read_items(const Fields& fields, const Value& list, const std::string& what,
                          const char* expected) {
  std::vector<T> items;
  for (const Value& item : fields.typed<List>(list, what, "a list").items)
    items.push_back(fields.typed<T>(item, "each item of " + what, expected));
  return items;
}

GraphAttribute read_attribute(const Fields& fields, const Member& member) {
  const std::string what = "the attribute " + quote(key_text(member.key));
  const std::vector<Value>& pair = fields.typed<List>(member.value, what, "[type, value]").items;
  if (pair.size() != 2) fields.refuse(what + " must be [type, value]");
  const auto& tag = fields.typed<std::string>(pair[0], "the type of " + what, "a string");
  if (tag == "int") return fields.typed<std::int64_t>(pair[1], what, "a whole number");
  if (tag == "str") return fields.typed<std::string>(pair[1], what, "a string");
  if (tag == "list_int") return read_items<std::int64_t>(fields, pair[1], what, "a whole number");
  if (tag == "list_str") return read_items<std::string>(fields, pair[1], what, "a string");
  fields.refuse(cat(what, " has the type ", quote(tag), ", and not int, str, list_int or list_str"));
}

/// MXNet ignores `node_row_ptr`, so files that were edited by hand have stale ones. Those are not used.
void take_output_counts(const Fields& fields, std::vector<GraphNode>& nodes) {
  const std::span<const Value> totals = fields.optional_list("node_row_ptr");
  if (totals.size() != nodes.size() + 1) return;
  std::vector<std::uint32_t> counts;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const std::int64_t count =
        std::int64_t{fields.index(totals[i + 1], "node_row_ptr")} - fields.index(totals[i], "node_row_ptr");
    if (count < 1 || (nodes[i].is_variable() && count != 1)) return;
    counts.push_back(static_cast<std::uint32_t>(count));
  }
  for (std::size_t i = 0; i < nodes.size(); ++i) nodes[i].outputs = counts[i];
}

Graph read_scope(const Value& object, const std::string& owner, std::size_t& unused) {
  const Fields fields(object, owner + "the graph", {"nodes", "arg_nodes", "node_row_ptr", "heads", "attrs"});
  std::vector<GraphNode> nodes;
  for (const Value& node : fields.list("nodes"))
    nodes.push_back(read_node(node, cat(owner, "node ", nodes.size()), unused));
  for (const Value& item : fields.list("arg_nodes")) {
    const std::uint32_t id = fields.index(item, "arg_nodes");
    if (id >= nodes.size()) fields.refuse(cat("arg_nodes names node ", id, ", and there are ", nodes.size()));
    if (!nodes[id].is_variable())
      fields.refuse(cat("arg_nodes names ", graph::node_text(id, nodes[id]), ", which is not a variable"));
  }
  take_output_counts(fields, nodes);
  GraphAttributes attrs;
  for (const Member& member : fields.optional_map("attrs"))
    attrs[key_text(member.key)] = read_attribute(fields, member);
  std::vector<GraphEntry> heads = fields.entries("heads");
  unused += nodes.size();
  try {
    Graph scope(std::move(nodes), std::move(heads), std::move(attrs));
    unused -= scope.nodes().size();
    return scope;
  } catch (const ArgumentError& error) {
    throw ArgumentError(owner + error.what());
  }
}

Graph parse_symbol(std::string_view text, const std::string& origin, graph::Registrations registrations) {
  try {
    std::size_t unused = 0;
    const Graph read = read_scope(parse_json(text, origin), "", unused);
    if (unused > 0)
      report_warning(
          cat(quote(origin), " has nodes that no output needs; as in MXNet, ", unused, " left out"));
    return graph::upgrade(
        read, graph::integer_attribute(read, graph::version_key).value_or(graph::unstamped_version),
        registrations);
  } catch (const ArgumentError& error) {
    throw FormatError(cat("cannot read ", quote(origin), ": ", error.what()));
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(cat("cannot read ", quote(origin), ": ", error.what()));
  }
}

}  // namespace

Graph read_symbol(const InputFile& input) {
  return parse_symbol(input.bytes().read(), input.path(), graph::Registrations::ignore);
}

}  // namespace mstore::mxnet

mstore::Graph mstore::Graph::from_json(std::string_view text) {
  return mxnet::parse_symbol(text, "the symbol", graph::Registrations::use);
}

mstore::Graph mstore::Graph::load(const std::filesystem::path& path) {
  const InputFile input(os::File::open(os::absolute(path)));
  return mxnet::parse_symbol(input.bytes().read(), input.path(), graph::Registrations::use);
}
