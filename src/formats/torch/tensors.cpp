#include <algorithm>

#include "formats/torch/rebuilder.hpp"
#include "tensor/layout.hpp"

namespace mstore::torch {
namespace {

/// For a dtype that mstore lacks, the integers that hold its bits.
std::optional<DType> bits_of(std::string_view global) {
  if (global == "torch.complex32") return DType::int32;
  if (global == "torch.bits16") return DType::int16;
  const bool narrow = !global.empty() && global.back() >= '1' && global.back() <= '7' &&
                      (global.substr(0, global.size() - 1) == "torch.int" ||
                       global.substr(0, global.size() - 1) == "torch.uint");
  if (narrow || global == "torch.bits8" || global == "torch.bits1x8" || global == "torch.bits2x4" ||
      global == "torch.bits4x2")
    return DType::uint8;
  return {};
}

std::string unqualified(std::string_view global) {
  return std::string(global.substr(global.rfind('.') + 1));
}

Composite named_constant(std::string_view global) {
  return {"torch.constant", {}, {{"name", unqualified(global)}}};
}

List list_of(const Dims& dims) {
  return {{dims.begin(), dims.end()}};
}

}  // namespace

bool Rebuilder::is_tensor_class(std::string_view global) {
  return global == "torch.Tensor" ||
         (global.ends_with("Tensor") && storage_dtype(cat(global.substr(0, global.size() - 6), "Storage")));
}

Rebuilder::Made Rebuilder::constant(std::string_view global) {
  static const auto& names = *new std::set<std::string_view>{"torch.qint8",
                                                             "torch.quint8",
                                                             "torch.qint32",
                                                             "torch.quint4x2",
                                                             "torch.quint2x4",
                                                             "torch.per_tensor_affine",
                                                             "torch.per_tensor_symmetric",
                                                             "torch.per_channel_affine",
                                                             "torch.per_channel_symmetric",
                                                             "torch.per_channel_affine_float_qparams",
                                                             "torch.contiguous_format",
                                                             "torch.preserve_format",
                                                             "torch.channels_last",
                                                             "torch.channels_last_3d"};
  if (const std::optional<DType> dtype = named_dtype(global)) return DTypeValue{*dtype, true};
  // A memory format gives its whole name, and pickle puts any module that imports torch before it.
  if (const std::size_t inner = global.rfind(".torch."); inner != std::string_view::npos)
    global.remove_prefix(inner + 1);
  if (names.contains(global) || bits_of(global)) return named_constant(global);
  return {};
}

Rebuilder::Made Rebuilder::layout(const PickleNode& call) {
  return named_constant(build_as<std::string>(argument(call, 0), "a layout"));
}

Value Rebuilder::bare_storage(const StorageId& id) {
  shortfall_.changes.insert("bare storages as vectors");
  const auto length = static_cast<std::int64_t>(id.view_size / info(id.dtype).size());
  return storages_.view(id, id.dtype, 0, {length}, {1}, {});
}

/// Dense and quantised tensors both start with a storage, an offset, a shape and strides.
TensorView Rebuilder::strided(const PickleNode& arguments, std::optional<DType> dtype,
                              Conversion conversion) {
  const StorageId id(item_of(arguments, 0));
  Dims shape = dims_of(item_of(arguments, 2));
  spend(shape.size() / 8);
  return storages_.view(id, dtype.value_or(id.dtype), integer_of(item_of(arguments, 1)), std::move(shape),
                        dims_of(item_of(arguments, 3)), conversion);
}

Rebuilder::Made Rebuilder::dense(const PickleNode& call) {
  if (!is_storage(argument(call, 0))) return {};
  const bool names_dtype = call.text.ends_with("_v3");
  const std::size_t flags_at = names_dtype ? 7 : 6;
  Conversion conversion;
  if (argument_count(call) > flags_at && argument(call, flags_at).kind != Kind::none) {
    const Dict flags = build_as<Dict>(argument(call, flags_at), "a tensor's flags");
    const auto is_set = [&](const char* name) {
      return flags.find(name) != nullptr && *flags.find(name) == Value(true);
    };
    conversion = {.conjugate = is_set("conj"), .negate = is_set("neg")};
  }
  if (!names_dtype) return strided(*call.arguments, {}, conversion);
  const std::string_view name = of_kind(argument(call, 6), Kind::global, "a dtype").text;
  if (const std::optional<DType> dtype = named_dtype(name))
    return strided(*call.arguments, dtype, conversion);
  if (!bits_of(name) || conversion.conjugate || conversion.negate || storages_.big_endian) return {};
  return Composite{"torch.view",
                   {{"values", strided(*call.arguments, bits_of(name), {})}},
                   {{"dtype", unqualified(name)}}};
}

/// Before PyTorch 0.4, a tensor could be made empty and be given its storage as its state.
Rebuilder::Made Rebuilder::tensor_object(const PickleNode& call) {
  if (call.state == nullptr || call.state->kind != Kind::tuple || call.state->items.size() != 4 ||
      !is_storage(item_of(*call.state, 0)))
    return {};
  return strided(*call.state, {}, {});
}

Rebuilder::Made Rebuilder::parameter(const PickleNode& call) {
  // Before PyTorch 0.4, its state was its data, gradient, hooks and flags.
  const bool is_class = !call.text.starts_with("torch._utils.");
  const bool in_state =
      is_class && call.state != nullptr && call.state->kind == Kind::tuple && call.state->items.size() == 5;
  if (is_class && !in_state && argument_count(call) == 0) return {};
  Value value = expand(in_state ? item_of(*call.state, 0) : argument(call, 0));
  const bool requires_grad = in_state ? integer_of(item_of(*call.state, 3)) != 0
                                      : argument_count(call) < 2 || integer_of(argument(call, 1)) != 0;
  if (argument_count(call) > 3) shortfall_.changes.insert("tensors without their Python attributes");
  if (auto* composite = value.get_if<Composite>()) {
    // After the shape, where a direct save puts it, so that both give one id.
    std::vector<Member>& attrs = composite->attrs.members;
    if (composite->kind.starts_with("torch.sparse"))
      attrs.insert(attrs.begin() + 1, {"requires_grad", requires_grad});
  } else if (auto* tensor = value.get_if<TensorView>()) {
    tensor->set_traits({.torch = true, .parameter = true, .requires_grad = requires_grad});
  } else {
    return record({.type = "torch.nn.parameter.Parameter",
                   .args = {std::move(value), requires_grad},
                   .form = Record::Form::call});
  }
  return value;
}

Rebuilder::Made Rebuilder::tensor_with_attributes(const PickleNode& call) {
  const PickleNode& maker = argument(call, 0);
  const PickleNode& type = argument(call, 1);
  if (maker.kind != Kind::global || type.kind != Kind::global) return {};
  // Such a subclass has no values of its own, and its tensors are among its attributes.
  if (maker.text == "torch._utils._rebuild_wrapper_subclass") {
    return record({.type = std::string(type.text),
                   .args = build_items(sequence_of(argument(call, 2))),
                   .state = build(argument(call, 3))});
  }
  if (maker.text.starts_with("torch._tensor.")) return {};
  const bool is_subclass = type.text != "torch.Tensor" && type.text != "torch.nn.parameter.Parameter";
  shortfall_.changes.insert(is_subclass ? "tensors without their subclasses and attributes"
                                        : "tensors without their Python attributes");
  return convert_call({.kind = Kind::call, .text = maker.text, .arguments = &argument(call, 2)});
}

/// From a device whose tensors have no storage, such as a TPU.
Rebuilder::Made Rebuilder::from_device(const PickleNode& call) {
  const Value data = expand(argument(call, 0));
  const std::optional<DType> dtype = named_dtype(argument(call, 1).text);
  if (data.get_if<TensorView>() == nullptr) return {};
  TensorView tensor = data.as<TensorView>();
  if (dtype == DType::bfloat16 && tensor.dtype() == DType::float32 && !tensor.reader() && tensor.size() > 0) {
    // NumPy lacks bfloat16, so they were widened, and are the upper halves.
    Dims strides = tensor.strides();
    for (std::size_t i = 0; i < strides.size(); ++i) strides[i] = tensor.shape()[i] > 1 ? 2 * strides[i] : 1;
    tensor = TensorView(tensor.buffer(), tensor.offset() + 2, *dtype, tensor.shape(), strides);
  }
  if (tensor.dtype() != dtype) return {};
  tensor.set_traits({.torch = true});
  return tensor;
}

Rebuilder::Made Rebuilder::sparse(const PickleNode& call) {
  Composite composite{
      std::string(string_of(argument(of_kind(argument(call, 0), Kind::call, "a layout"), 0)))};
  const std::string& kind = composite.kind;
  std::vector<std::string> parts = {"indices", "values"};
  if (kind == "torch.sparse_csr" || kind == "torch.sparse_bsr") {
    parts = {"crow_indices", "col_indices", "values"};
  } else if (kind == "torch.sparse_csc" || kind == "torch.sparse_bsc") {
    parts = {"ccol_indices", "row_indices", "values"};
  } else if (kind != "torch.sparse_coo") {
    spend(kind.size() / bytes_per_value);
    return {};
  }
  const PickleNode& data = argument(call, 1);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Value part = expand(item_of(data, i));
    if (part.get_if<TensorView>() == nullptr) return {};
    composite.parts.append(parts[i], std::move(part));
  }
  const Dims shape = dims_of(item_of(data, parts.size()));
  spend(shape.size());
  composite.attrs.append("shape", list_of(shape));
  if (kind == "torch.sparse_coo")
    composite.attrs.append("coalesced", data.items.size() > 3 && data.items[3]->number != 0);
  return composite;
}

Rebuilder::Made Rebuilder::nested(const PickleNode& call) {
  Composite composite{"torch.nested"};
  for (const char* name : {"values", "sizes", "strides", "offsets"}) {
    Value part = expand(argument(call, composite.parts.members.size()));
    if (part.get_if<TensorView>() == nullptr) return {};
    composite.parts.append(name, std::move(part));
  }
  return composite;
}

/// PyTorch 1.3 wrote a channel's scales and zero points as lists.
template <typename T>
TensorView Rebuilder::per_channel(const PickleNode& node) {
  if (node.kind != Kind::list) return build_as<TensorView>(node, "a quantised tensor's part");
  std::vector<T> numbers;
  for (const PickleNode* item : node.items) numbers.push_back(build_as<T>(*item, "a number"));
  TensorView tensor = TensorView::of(std::move(numbers), {static_cast<std::int64_t>(node.items.size())});
  tensor.set_traits({.torch = true});
  return tensor;
}

Rebuilder::Made Rebuilder::quantized(const PickleNode& call) {
  const StorageId id(argument(call, 0));
  Composite composite{"torch.quantized"};
  if (id.packed_dtype.empty()) {
    composite.parts.append("values", strided(*call.arguments, {}, {}));
  } else {
    const Dims shape = dims_of(argument(call, 2));
    const Dims strides = dims_of(argument(call, 3));
    spend(shape.size() + strides.size());
    if (integer_of(argument(call, 1)) != 0 || strides.size() != shape.size() ||
        !checked_nbytes(DType::uint8, shape) || !is_contiguous(shape, strides))
      return {};
    const auto length = static_cast<std::int64_t>(id.view_size);
    composite = {"torch.quantized_packed",
                 {{"values", storages_.view(id, DType::uint8, 0, {length}, {1}, {})}},
                 {{"dtype", std::string(id.packed_dtype)}, {"shape", list_of(shape)}}};
  }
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

}  // namespace mstore::torch
