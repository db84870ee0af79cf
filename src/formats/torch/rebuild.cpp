#include "formats/torch/rebuild.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <unordered_map>

#include "base/report.hpp"
#include "formats/numpy/array_header.hpp"
#include "formats/torch/arguments.hpp"
#include "mstore/limits.hpp"
#include "tree/names.hpp"

namespace mstore::torch {
namespace {

using Kind = PickleNode::Kind;

/// Quantised dtypes and schemes, which Python restores by name.
bool is_torch_constant(std::string_view global) {
  static const auto& names = *new std::set<std::string_view>{"torch.qint8",
                                                             "torch.quint8",
                                                             "torch.qint32",
                                                             "torch.per_tensor_affine",
                                                             "torch.per_tensor_symmetric",
                                                             "torch.per_channel_affine",
                                                             "torch.per_channel_symmetric",
                                                             "torch.per_channel_affine_float_qparams"};
  return names.contains(global);
}

/// Types that are only ever an argument of an allowed call.
bool is_type_argument(std::string_view global) {
  static const auto& names = *new std::set<std::string_view>{"torch.Tensor",
                                                             "torch.nn.parameter.Parameter",
                                                             "torch.serialization._get_layout",
                                                             "numpy.ndarray",
                                                             "builtins.dict",
                                                             "builtins.list",
                                                             "builtins.int",
                                                             "builtins.long",
                                                             "builtins.float"};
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

npy::ArrayHeader numpy_type(const PickleNode& node) {
  if (!is_call(node, "numpy.dtype") || node.state == nullptr) throw Malformed("a NumPy value has no dtype");
  npy::ArrayHeader header;
  header.set_type(cat(string_of(item_of(*node.state, 1)), string_of(item_of(*node.arguments, 0))));
  return header;
}

class Rebuilder {
 public:
  using Handler = Value (Rebuilder::*)(const PickleNode& call);

  /// The calls that a pickle may make, and what stands in for each.
  static const std::map<std::string_view, Handler>& handlers() {
    static const auto& table = *new std::map<std::string_view, Handler>{
        {"torch._utils._rebuild_tensor", &Rebuilder::dense},
        {"torch._utils._rebuild_tensor_v2", &Rebuilder::dense},
        {"torch._utils._rebuild_tensor_v3", &Rebuilder::dense},
        {"torch._utils._rebuild_parameter", &Rebuilder::parameter},
        {"torch._utils._rebuild_parameter_with_state", &Rebuilder::parameter},
        {"torch._utils._rebuild_sparse_tensor", &Rebuilder::sparse},
        {"torch._utils._rebuild_qtensor", &Rebuilder::quantized},
        {"torch._tensor._rebuild_from_type_v2", &Rebuilder::tensor_with_attributes},
        {"torch.Size", &Rebuilder::size},
        {"torch.device", &Rebuilder::device},
        {"collections.OrderedDict", &Rebuilder::ordered_dict},
        {"collections.Counter", &Rebuilder::counter},
        {"collections.defaultdict", &Rebuilder::default_dict},
        {"builtins.set", &Rebuilder::set},
        {"builtins.frozenset", &Rebuilder::set},
        {"builtins.complex", &Rebuilder::complex},
        {"builtins.bytes", &Rebuilder::bytes},
        {"builtins.bytearray", &Rebuilder::bytes},
        {"_codecs.encode", &Rebuilder::encoded},
        {"numpy.dtype", &Rebuilder::numpy_dtype},
        {"numpy._core.multiarray.scalar", &Rebuilder::numpy_scalar},
        {"numpy._core.multiarray._reconstruct", &Rebuilder::numpy_array},
        {"numpy._core.numeric._frombuffer", &Rebuilder::numpy_array},
    };
    return table;
  }

  /// A pickle can repeat a shared value without end, so the tree may outgrow it only so far.
  Rebuilder(const Pickle& pickle, const Storages& storages)
      : storages_(storages),
        budget_(std::min<std::uint64_t>(limits::tree_nodes, (1 << 18) + 4 * pickle.size())) {}

  Value build(const PickleNode& node) {
    spend(1 + node.text.size() / bytes_per_value);
    if (++depth_ > limits::tree_depth)
      throw Unholdable("it contains itself, or is nested deeper than the limit of ", limits::tree_depth);
    Value value = convert(node);
    --depth_;
    return value;
  }

  /// What could be held only as something plainer.
  std::set<std::string> changes;

 private:
  static constexpr std::uint64_t bytes_per_value = 128;

  void spend(std::uint64_t values) {
    if ((spent_ += values) > budget_)
      throw Unholdable("its pickle expands past the limit of ", budget_,
                       " values; save large data as tensors");
  }

  Value convert(const PickleNode& node) {
    switch (node.kind) {
      case Kind::none: return {};
      case Kind::boolean: return node.number != 0;
      case Kind::integer: return node.number;
      case Kind::big_integer: return BigInt{std::string(node.text)};
      case Kind::real: return std::bit_cast<double>(node.number);
      case Kind::text: return std::string(node.text);
      case Kind::text_or_bytes:
        if (std::string text(node.text); is_utf8(text)) return text;
        [[fallthrough]];
      case Kind::bytes: return Bytes(std::string(node.text));
      case Kind::tuple: return Tuple{build_items(node)};
      case Kind::set: changes.insert("sets as lists"); [[fallthrough]];
      case Kind::list: return List{build_items(node)};
      case Kind::dict: return build_dict(node.items);
      case Kind::global: return constant(node.text);
      case Kind::persistent: return bare_storage(StorageId(node));
      case Kind::call: break;
    }
    const auto handler = handlers().find(node.text);
    if (handler == handlers().end())
      throw Unholdable("its pickle calls ", quote(node.text), ", which mstore never does");
    return (this->*handler->second)(node);
  }

  std::vector<Value> build_items(const PickleNode& node) {
    std::vector<Value> items;
    for (const PickleNode* item : node.items) items.push_back(build(*item));
    return items;
  }

  void add_member(Dict& dict, const PickleNode& key_node, const PickleNode& value) {
    Value key = build(key_node);
    if (auto* text = key.get_if<std::string>()) return dict.append(std::move(*text), build(value));
    if (const auto* number = key.get_if<std::int64_t>()) return dict.append(*number, build(value));
    throw Unholdable("a dict has a ", key.type_name(), " as a key, and mstore holds only str and int keys; ",
                     "load the file with torch, and save it with that dict's keys as strings");
  }

  Dict build_dict(const std::vector<PickleNode*>& pairs) {
    Dict dict;
    for (std::size_t i = 0; i + 1 < pairs.size(); i += 2) add_member(dict, *pairs[i], *pairs[i + 1]);
    return dict;
  }

  static const PickleNode& argument(const PickleNode& call, std::size_t index) {
    return item_of(*call.arguments, index);
  }
  static std::size_t argument_count(const PickleNode& call) { return sequence_of(*call.arguments).size(); }

  template <typename T>
  T build_as(const PickleNode& node, std::string_view what) {
    Value value = build(node);
    if (value.get_if<T>() == nullptr)
      throw Malformed("its pickle has a ", value.type_name(), " in place of ", what);
    return std::move(value.as<T>());
  }

  static Value constant(std::string_view name) {
    if (const std::optional<DType> dtype = named_dtype(name)) return DTypeValue{*dtype, true};
    if (is_torch_constant(name))
      return Composite{"torch.constant", {}, {{"name", std::string(name.substr(6))}}};
    throw Unholdable("it holds the class or function ", quote(name),
                     " as a value; save only tensors and plain values");
  }

  Value bare_storage(const StorageId& id) {
    changes.insert("bare storages as vectors");
    const auto length = static_cast<std::int64_t>(id.view_size / info(id.dtype).size());
    return storages_.view(id, id.dtype, 0, {length}, {1}, {});
  }

  /// Dense and quantised tensors both start with a storage, an offset, a shape and strides.
  TensorView strided(const PickleNode& call, std::optional<DType> dtype, Conversion conversion) {
    const StorageId id(argument(call, 0));
    Dims shape = dims_of(argument(call, 2));
    spend(shape.size() / 8);
    return storages_.view(id, dtype.value_or(id.dtype), integer_of(argument(call, 1)), std::move(shape),
                          dims_of(argument(call, 3)), conversion);
  }

  Value dense(const PickleNode& call) {
    std::optional<DType> dtype;
    std::size_t flags_at = 6;
    if (call.text.ends_with("_v3")) dtype = build_as<DTypeValue>(argument(call, flags_at++), "a dtype").dtype;
    Conversion conversion;
    if (argument_count(call) > flags_at && argument(call, flags_at).kind != Kind::none) {
      const Dict flags = build_as<Dict>(argument(call, flags_at), "a tensor's flags");
      const auto is_set = [&](const char* name) {
        return flags.find(name) != nullptr && *flags.find(name) == Value(true);
      };
      conversion = {.conjugate = is_set("conj"), .negate = is_set("neg")};
    }
    return strided(call, dtype, conversion);
  }

  Value parameter(const PickleNode& call) {
    Value value = build(argument(call, 0));
    const bool requires_grad = integer_of(argument(call, 1)) != 0;
    if (argument_count(call) > 3) changes.insert("tensors without their Python attributes");
    if (auto* composite = value.get_if<Composite>()) {
      // After the shape, where a direct save puts it, so that both give one id.
      std::vector<Member>& attrs = composite->attrs.members;
      if (composite->kind.starts_with("torch.sparse"))
        attrs.insert(attrs.begin() + 1, {"requires_grad", requires_grad});
    } else if (auto* tensor = value.get_if<TensorView>()) {
      tensor->set_traits({.torch = true, .parameter = true, .requires_grad = requires_grad});
    } else {
      throw Malformed("a parameter holds a ", value.type_name());
    }
    return value;
  }

  Value tensor_with_attributes(const PickleNode& call) {
    changes.insert("tensors without their Python attributes");
    return build({.kind = Kind::call, .text = argument(call, 0).text, .arguments = &argument(call, 2)});
  }

  Value sparse(const PickleNode& call) {
    const PickleNode& layout = of_kind(argument(call, 0), Kind::call, "a layout");
    Composite composite{std::string(string_of(argument(layout, 0)))};
    const std::string& kind = composite.kind;
    std::vector<std::string> parts = {"indices", "values"};
    if (kind == "torch.sparse_csr" || kind == "torch.sparse_bsr") {
      parts = {"crow_indices", "col_indices", "values"};
    } else if (kind == "torch.sparse_csc" || kind == "torch.sparse_bsc") {
      parts = {"ccol_indices", "row_indices", "values"};
    } else if (kind != "torch.sparse_coo") {
      throw Unholdable("a tensor has the layout ", quote(kind), "; save it as a dense one");
    }
    const PickleNode& data = argument(call, 1);
    for (std::size_t i = 0; i < parts.size(); ++i)
      composite.parts.append(parts[i], build_as<TensorView>(item_of(data, i), "a sparse tensor's part"));
    composite.attrs.append("shape", List{build_as<Tuple>(item_of(data, parts.size()), "a shape").items});
    if (kind == "torch.sparse_coo")
      composite.attrs.append("coalesced", data.items.size() > 3 && data.items[3]->number != 0);
    return composite;
  }

  /// PyTorch 1.3 wrote a channel's scales and zero points as lists.
  template <typename T>
  TensorView per_channel(const PickleNode& node) {
    if (node.kind != Kind::list) return build_as<TensorView>(node, "a quantised tensor's part");
    std::vector<T> numbers;
    for (const PickleNode* item : node.items) numbers.push_back(build_as<T>(*item, "a number"));
    TensorView tensor = TensorView::of(std::move(numbers), {static_cast<std::int64_t>(node.items.size())});
    tensor.set_traits({.torch = true});
    return tensor;
  }

  Value quantized(const PickleNode& call) {
    Composite composite{"torch.quantized", {{"values", strided(call, {}, {})}}};
    const PickleNode& scheme = argument(call, 4);
    if (item_of(scheme, 0).text == "torch.per_tensor_affine") {
      composite.attrs.append("scale", build_as<double>(item_of(scheme, 1), "a scale"));
      composite.attrs.append("zero_point", integer_of(item_of(scheme, 2)));
    } else {
      composite.parts.append("scales", per_channel<double>(item_of(scheme, 1)));
      composite.parts.append("zero_points", per_channel<std::int64_t>(item_of(scheme, 2)));
      composite.attrs.append("axis", integer_of(item_of(scheme, 3)));
    }
    return composite;
  }

  Value size(const PickleNode& call) { return Tuple{build_items(argument(call, 0))}; }

  Value device(const PickleNode& call) {
    changes.insert("devices as strings");
    const auto type = build_as<std::string>(argument(call, 0), "a device");
    return argument_count(call) > 1 ? cat(type, ":", integer_of(argument(call, 1))) : type;
  }

  Value ordered_dict(const PickleNode& call) {
    Dict dict = build_dict(call.items);
    dict.ordered = true;
    // Python 2 passed the members as a list of pairs.
    if (argument_count(call) > 0) {
      for (const PickleNode* pair : sequence_of(argument(call, 0)))
        add_member(dict, item_of(*pair, 0), item_of(*pair, 1));
    }
    if (call.state == nullptr) return dict;
    for (Member& attribute : build_as<Dict>(*call.state, "a dict's attributes").members) {
      if (key_text(attribute.key) == "_metadata") {
        dict.state_metadata = std::make_shared<const Value>(std::move(attribute.value));
      } else {
        changes.insert("dicts without their Python attributes");
      }
    }
    return dict;
  }

  Value counter(const PickleNode& call) {
    changes.insert("Counters as dicts");
    return build_as<Dict>(argument(call, 0), "a Counter's members");
  }

  Value default_dict(const PickleNode& call) {
    changes.insert("defaultdicts as dicts");
    return build_dict(call.items);
  }

  Value set(const PickleNode& call) {
    changes.insert("sets as lists");
    return argument_count(call) == 0 ? List() : build_as<List>(argument(call, 0), "a set's items");
  }

  Value complex(const PickleNode& call) {
    const std::array parts = {build_as<double>(argument(call, 0), "a float"),
                              build_as<double>(argument(call, 1), "a float")};
    return Scalar{DType::complex128, std::bit_cast<std::array<std::byte, 16>>(parts)};
  }

  Value bytes(const PickleNode& call) {
    if (argument_count(call) == 2) return encoded(call);
    return argument_count(call) == 0 ? Bytes() : build_as<Bytes>(argument(call, 0), "bytes");
  }

  Value encoded(const PickleNode& call) {
    const std::string_view encoding = string_of(argument(call, 1));
    if (encoding != "latin1" && encoding != "latin-1")
      throw Unholdable("it has bytes encoded as ", quote(encoding));
    spend(argument(call, 0).text.size() / bytes_per_value);
    return Bytes(encode_latin1(string_of(argument(call, 0))));
  }

  Buffer numpy_data(const PickleNode& node) {
    const Value data = build(node);
    if (node.kind == Kind::text_or_bytes) return buffer_holding(std::string(node.text));
    if (data.get_if<Bytes>() == nullptr)
      throw Malformed("a NumPy value has a ", data.type_name(), " as its data");
    return buffer_holding(std::string(data.as<Bytes>().view()));
  }

  Value numpy_dtype(const PickleNode& call) {
    const npy::ArrayHeader type = numpy_type(call);
    if (type.big_endian) changes.insert("big-endian dtypes as native ones");
    return DTypeValue{type.dtype, false};
  }

  Value numpy_scalar(const PickleNode& call) {
    const TensorView element = numpy_type(argument(call, 0)).view(numpy_data(argument(call, 1)), 0);
    Scalar scalar{element.dtype()};
    element.read(0, std::span(scalar.bytes).first(element.nbytes()));
    return scalar;
  }

  Value numpy_array(const PickleNode& call) {
    // One array under two names stays one.
    if (const auto found = arrays_.find(call.arguments);
        found != arrays_.end() && found->second.first == call.state)
      return found->second.second;
    const bool in_arguments = call.text.ends_with("_frombuffer");
    if (!in_arguments && call.state == nullptr) throw Malformed("a NumPy array has no contents");
    npy::ArrayHeader header = numpy_type(in_arguments ? argument(call, 1) : item_of(*call.state, 2));
    header.shape = dims_of(in_arguments ? argument(call, 2) : item_of(*call.state, 1));
    if (in_arguments && string_of(argument(call, 3)) == "K")
      throw Unholdable(
          "a NumPy array has its axes in neither C nor Fortran order; save it with the default protocol");
    header.fortran_order =
        in_arguments ? string_of(argument(call, 3)) == "F" : integer_of(item_of(*call.state, 3)) != 0;
    TensorView array = header.view(numpy_data(in_arguments ? argument(call, 0) : item_of(*call.state, 4)), 0);
    arrays_.insert_or_assign(call.arguments, std::pair(call.state, array));
    return array;
  }

  const Storages& storages_;
  std::uint64_t budget_;
  std::uint64_t spent_ = 0;
  std::size_t depth_ = 0;
  /// By their arguments, with the state that each was made from.
  std::unordered_map<const PickleNode*, std::pair<const PickleNode*, TensorView>> arrays_;
};

}  // namespace

void check_globals(const Pickle& pickle) {
  std::vector<std::string> refused;
  for (const std::string& name : pickle.global_names()) {
    if (!Rebuilder::handlers().contains(name) && !storage_dtype(name) && !named_dtype(name) &&
        !is_torch_constant(name) && !is_type_argument(name))
      refused.push_back(name);
  }
  if (refused.empty()) return;
  throw Unholdable(
      "its pickle needs ", quote_some(refused), ", and mstore never runs code from a model; ",
      "if you trust the file, read it with torch.load(path, weights_only=False), replace each such object ",
      "by plain values (vars(x) for a Namespace, x.state_dict() for a module), and save it again");
}

Value rebuild(const Pickle& pickle, const Storages& storages, const std::string& path) {
  Rebuilder rebuilder(pickle, storages);
  Value tree = rebuilder.build(pickle.root());
  if (!rebuilder.changes.empty()) {
    report_warning(cat("in ", quote(path), ", mstore reads ",
                       join({rebuilder.changes.begin(), rebuilder.changes.end()}, ", ")));
  }
  return tree;
}

}  // namespace mstore::torch
