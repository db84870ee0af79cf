#include "formats/torch/rebuild.hpp"

#include <algorithm>
#include <bit>

#include "formats/torch/rebuilder.hpp"
#include "mstore/limits.hpp"
#include "tree/records.hpp"

namespace mstore::torch {
namespace {

/// What is not worth a word if the tree has no record of it.
bool is_harmless(std::string_view global) {
  static const auto& names = *new std::set<std::string_view>{"builtins.complex",
                                                             "builtins.dict",
                                                             "builtins.float",
                                                             "builtins.int",
                                                             "builtins.list",
                                                             "builtins.object",
                                                             "builtins.str",
                                                             "builtins.tuple",
                                                             "numpy.ndarray",
                                                             "collections.defaultdict",
                                                             "copyreg._reconstructor",
                                                             "torch._utils._rebuild_wrapper_subclass",
                                                             "torch.device"};
  return names.contains(global);
}

/// Protocol 2 has no bytes, and writes them as the text that they are in Latin-1.
std::string encode_latin1(std::string_view utf8) {
  std::string bytes;
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    const auto lead = static_cast<unsigned char>(utf8[i]);
    if (lead >= 0x80 && ((lead & 0xfe) != 0xc2 || ++i == utf8.size()))
      throw Malformed("its pickle has bytes that are not Latin-1");
    bytes += static_cast<char>(lead < 0x80 ? lead : lead << 6 | (utf8[i] & 0x3f));
  }
  return bytes;
}

bool has_parts(const PickleNode& node) {
  return !node.items.empty() || node.arguments != nullptr;
}

std::string type_of(const PickleNode& node) {
  switch (node.kind) {
    case PickleNode::Kind::call: return std::string(node.text);
    case PickleNode::Kind::tuple: return "builtins.tuple";
    case PickleNode::Kind::list: return "builtins.list";
    case PickleNode::Kind::set: return "builtins.set";
    case PickleNode::Kind::frozenset: return "builtins.frozenset";
    case PickleNode::Kind::dict: return "builtins.dict";
    case PickleNode::Kind::bytes: return "builtins.bytes";
    case PickleNode::Kind::big_integer: return "builtins.int";
    case PickleNode::Kind::persistent: return "mstore.persistent_id";
    default: return "builtins.str";
  }
}

}  // namespace

/// The calls that stand for something other than a record of themselves.
const std::map<std::string_view, Rebuilder::Handler>& Rebuilder::handlers() {
  static const auto& table = *new std::map<std::string_view, Handler>{
      {"torch._utils._rebuild_tensor", {&Rebuilder::dense, true}},
      {"torch._utils._rebuild_tensor_v2", {&Rebuilder::dense, true}},
      {"torch._utils._rebuild_tensor_v3", {&Rebuilder::dense, true}},
      {"torch._utils._rebuild_parameter", {&Rebuilder::parameter, true}},
      {"torch._utils._rebuild_parameter_with_state", {&Rebuilder::parameter, true}},
      {"torch.nn.parameter.Parameter", {&Rebuilder::parameter, true}},
      {"torch._utils._rebuild_sparse_tensor", {&Rebuilder::sparse, true}},
      {"torch._utils._rebuild_nested_tensor", {&Rebuilder::nested, true}},
      {"torch._utils._rebuild_qtensor", {&Rebuilder::quantized, true}},
      {"torch._utils._rebuild_device_tensor_from_cpu_tensor", {&Rebuilder::from_device, true}},
      {"torch._utils._rebuild_device_tensor_from_numpy", {&Rebuilder::from_device, true}},
      {"torch._utils._rebuild_xla_tensor", {&Rebuilder::from_device, true}},
      {"torch._tensor._rebuild_from_type", {&Rebuilder::tensor_with_attributes, true}},
      {"torch._tensor._rebuild_from_type_v2", {&Rebuilder::tensor_with_attributes, true}},
      {"numpy._core.multiarray._reconstruct", {&Rebuilder::numpy_array, true}},
      {"numpy._core.numeric._frombuffer", {&Rebuilder::numpy_array, true}},
      {"numpy._core.multiarray.scalar", {&Rebuilder::numpy_scalar}},
      {"numpy.dtype", {&Rebuilder::numpy_dtype}},
      {"torch.serialization._get_layout", {&Rebuilder::layout}},
      {"torch.torch_version.TorchVersion", {&Rebuilder::first_argument}},
      {"torch.jit._pickle.build_boollist", {&Rebuilder::first_argument}},
      {"torch.jit._pickle.build_doublelist", {&Rebuilder::first_argument}},
      {"torch.jit._pickle.build_intlist", {&Rebuilder::first_argument}},
      {"torch.jit._pickle.build_tensorlist", {&Rebuilder::first_argument}},
      {"torch.jit._pickle.restore_type_tag", {&Rebuilder::first_argument}},
      {"torch.Size", {&Rebuilder::collection}},
      {"builtins.set", {&Rebuilder::collection}},
      {"builtins.frozenset", {&Rebuilder::collection}},
      {"collections.OrderedDict", {&Rebuilder::ordered_dict}},
      {"collections.Counter", {&Rebuilder::counter}},
      {"builtins.bytes", {&Rebuilder::bytes}},
      {"builtins.bytearray", {&Rebuilder::bytes}},
      {"_codecs.encode", {&Rebuilder::encoded}},
  };
  return table;
}

Rebuilder::Rebuilder(const Pickle& pickle, const Storages& storages, ScriptClasses* script,
                     Shortfall& shortfall)
    : pickle_(pickle),
      storages_(storages),
      script_(script),
      shortfall_(shortfall),
      budget_(std::min<std::uint64_t>(limits::tree_nodes, shortfall.spare_values + 4 * pickle.size())) {}

Value Rebuilder::run() {
  Value tree = build(pickle_.root());
  shortfall_.spare_values -= std::min(shortfall_.spare_values, spent_ - std::min(spent_, 4 * pickle_.size()));
  for (const std::string& name : pickle_.global_names()) {
    if (!recorded_types_.contains(name) && !handlers().contains(name) && !storage_dtype(name) &&
        !is_tensor_class(name) && !constant(name) && !is_harmless(name))
      shortfall_.dropped_types.insert(name);
  }
  return tree;
}

Value Rebuilder::build(const PickleNode& node) {
  if (is_open(node) || !is_repeated_too_often(node)) return expand(node);
  shortfall_.changes.insert(cat("repeats past the limit of ", budget_, " values as 'mstore.repeat' records"));
  return record({.type = "mstore.repeat", .args = {type_of(node)}});
}

Value Rebuilder::expand(const PickleNode& node) {
  if (is_open(node)) return cycle_record(node);
  spend(node.text.size() / bytes_per_value);
  if (!has_parts(node) && node.text.size() < bytes_per_value) {
    spend(1);
    return convert(node);
  }
  enter(node);
  Value value = convert(node);
  leave();
  return value;
}

void Rebuilder::enter(const PickleNode& node) {
  spend(1);
  if (path_.size() >= limits::tree_depth)
    throw Unholdable("it is nested deeper than the limit of ", limits::tree_depth);
  path_.push_back(&node);
  entered_[&node] = true;
}

void Rebuilder::leave() {
  entered_[path_.back()] = false;
  path_.pop_back();
}

bool Rebuilder::is_open(const PickleNode& node) const {
  const auto found = has_parts(node) ? entered_.find(&node) : entered_.end();
  return found != entered_.end() && found->second;
}

bool Rebuilder::is_repeated_too_often(const PickleNode& node) const {
  if (spent_ <= budget_ || !entered_.contains(&node)) return false;
  const auto handler = node.kind == Kind::call ? handlers().find(node.text) : handlers().end();
  return handler == handlers().end() || !handler->second.is_tensor;
}

void Rebuilder::spend(std::uint64_t values) {
  if ((spent_ += values) > 2 * budget_) {
    throw Unholdable("its pickle expands past the limit of ", 2 * budget_,
                     " values; save large data as tensors");
  }
}

Value Rebuilder::convert(const PickleNode& node) {
  switch (node.kind) {
    case Kind::none: return {};
    case Kind::boolean: return node.number != 0;
    case Kind::integer: return node.number;
    case Kind::big_integer: return BigInt{std::string(node.text)};
    case Kind::real: return std::bit_cast<double>(node.number);
    case Kind::text: return text(std::string(node.text));
    case Kind::text_or_bytes:
      if (std::string decoded(node.text); is_utf8(decoded)) return decoded;
      [[fallthrough]];
    case Kind::bytes: return Bytes(std::string(node.text));
    case Kind::tuple: return Tuple{build_items(node.items)};
    case Kind::list: return List{build_items(node.items)};
    case Kind::set:
    case Kind::frozenset:
      return record({.type = type_of(node), .form = Record::Form::call, .items = build_items(node.items)});
    case Kind::dict: return dict_of(build_pairs(entries_of(node)), false);
    case Kind::global:
      if (Made known = constant(node.text)) return std::move(*known);
      return name_record(node.text);
    case Kind::persistent:
      if (is_storage(node)) return bare_storage(StorageId(node));
      return record({.type = type_of(node), .args = {build(*node.arguments)}, .form = Record::Form::call});
    case Kind::call: break;
  }
  return convert_call(node);
}

Value Rebuilder::convert_call(const PickleNode& call) {
  const auto handler = handlers().find(call.text);
  Made made = handler != handlers().end()  ? (this->*handler->second.make)(call)
              : is_tensor_class(call.text) ? tensor_object(call)
                                           : module(call);
  return made ? std::move(*made) : call_record(call);
}

std::vector<Value> Rebuilder::build_items(const std::vector<PickleNode*>& nodes) {
  std::vector<Value> items;
  items.reserve(nodes.size());
  for (const PickleNode* item : nodes) items.push_back(build(*item));
  return items;
}

Rebuilder::NodePairs Rebuilder::entries_of(const PickleNode& mapping) {
  NodePairs entries;
  // Python 2 passed the members as a list of pairs.
  if (is_call(mapping, "collections.OrderedDict") && argument_count(mapping) > 0) {
    for (const PickleNode* pair : sequence_of(argument(mapping, 0)))
      entries.emplace_back(&item_of(*pair, 0), &item_of(*pair, 1));
  }
  for (std::size_t i = 0; i + 1 < mapping.items.size(); i += 2)
    entries.emplace_back(mapping.items[i], mapping.items[i + 1]);
  // Looking through them is work too, even if none is built.
  spend(entries.size() / 8);
  for (const auto& entry : entries) spend(entry.first->text.size() / bytes_per_value);
  return entries;
}

Rebuilder::Pairs Rebuilder::build_pairs(const NodePairs& entries) {
  Pairs pairs;
  pairs.reserve(entries.size());
  for (const auto& [key, value] : entries) {
    Value built = build(*key);
    pairs.emplace_back(std::move(built), build(*value));
  }
  return pairs;
}

Value Rebuilder::record(Record made) {
  // Its head is several values.
  spend(3 + made.type.size() / bytes_per_value);
  recorded_types_.insert(made.type);
  return record_value(std::move(made));
}

Value Rebuilder::name_record(std::string_view global) {
  return record({.type = std::string(global), .form = Record::Form::name});
}

Value Rebuilder::call_record(const PickleNode& call) {
  Record made{.type = std::string(call.text),
              .args = build_items(sequence_of(*call.arguments)),
              .form = call.is_new ? Record::Form::object : Record::Form::call};
  const PickleNode& holder = call.base != nullptr && call.items.empty() ? *call.base : call;
  if (holder.is_keyed) {
    made.pairs = build_pairs(entries_of(holder));
  } else {
    made.items = build_items(holder.items);
  }
  if (call.state != nullptr) made.state = build(*call.state);
  return record(std::move(made));
}

/// A tree cannot hold itself, so this says which of the values around it is meant.
Value Rebuilder::cycle_record(const PickleNode& target) {
  std::int64_t nearer = 0;
  for (auto node = path_.rbegin(); *node != &target; ++node)
    nearer += (*node)->kind == target.kind && (*node)->text == target.text ? 1 : 0;
  return record({.type = "mstore.cycle", .args = {type_of(target), nearer}});
}

/// Python's text may hold lone surrogates.
Value Rebuilder::text(std::string bytes) {
  if (is_utf8(bytes)) return bytes;
  return record({.type = "builtins.str", .args = {Bytes(std::move(bytes))}, .form = Record::Form::call});
}

Rebuilder::Made Rebuilder::first_argument(const PickleNode& call) {
  return argument_count(call) > 0 ? Made(build(argument(call, 0))) : Made();
}

Rebuilder::Made Rebuilder::collection(const PickleNode& call) {
  if (argument_count(call) != 1 || call.state != nullptr || !call.items.empty()) return {};
  const PickleNode& items = argument(call, 0);
  if (items.kind != Kind::list && items.kind != Kind::tuple) return {};
  return record({.type = type_of(call), .form = Record::Form::call, .items = build_items(items.items)});
}

Rebuilder::Made Rebuilder::counter(const PickleNode& call) {
  if (argument_count(call) != 1 || argument(call, 0).kind != Kind::dict || !call.items.empty()) return {};
  return record({.type = type_of(call),
                 .form = Record::Form::call,
                 .pairs = build_pairs(entries_of(argument(call, 0)))});
}

Rebuilder::Made Rebuilder::ordered_dict(const PickleNode& call) {
  if (call.state != nullptr && call.state->kind != Kind::dict) return {};
  std::optional<Value> metadata;
  for (const auto& [name, attribute] : call.state != nullptr ? entries_of(*call.state) : NodePairs()) {
    if (name->text == "_metadata") {
      metadata = build(*attribute);
    } else {
      shortfall_.changes.insert("dicts without their Python attributes");
    }
  }
  return dict_of(build_pairs(entries_of(call)), true, std::move(metadata));
}

Rebuilder::Made Rebuilder::bytes(const PickleNode& call) {
  if (argument_count(call) == 0) return Bytes();
  if (argument_count(call) == 2) return encoded(call);
  const PickleNode& data = argument(call, 0);
  return data.kind == Kind::bytes || is_call(data, "_codecs.encode") ? Made(expand(data)) : Made();
}

Rebuilder::Made Rebuilder::encoded(const PickleNode& call) {
  if (argument_count(call) != 2 ||
      (argument(call, 1).text != "latin1" && argument(call, 1).text != "latin-1"))
    return {};
  spend(argument(call, 0).text.size() / bytes_per_value);
  return Bytes(encode_latin1(string_of(argument(call, 0))));
}

Value rebuild(const Pickle& pickle, const Storages& storages, ScriptClasses* script, Shortfall& shortfall) {
  return Rebuilder(pickle, storages, script, shortfall).run();
}

}  // namespace mstore::torch
