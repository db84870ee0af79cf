#include <algorithm>

#include "formats/numpy/array_header.hpp"
#include "formats/torch/rebuilder.hpp"

namespace mstore::torch {
namespace {

/// Empty for strings, records, objects and dates.
std::optional<npy::ArrayHeader> numpy_type(const PickleNode& node) {
  if (!is_call(node, "numpy.dtype") || node.state == nullptr ||
      argument(node, 0).kind == PickleNode::Kind::global)
    return {};
  constexpr std::size_t longest_code = 8;
  npy::ArrayHeader header;
  try {
    header.set_type(cat(string_of(item_of(*node.state, 1)).substr(0, longest_code),
                        string_of(argument(node, 0)).substr(0, longest_code)));
  } catch (const Unholdable&) {
    return {};
  }
  return header;
}

}  // namespace

Buffer Rebuilder::numpy_data(const PickleNode& node) {
  const Value data = expand(node);
  if (node.kind == Kind::text_or_bytes) return buffer_holding(std::string(node.text));
  if (data.get_if<Bytes>() == nullptr)
    throw Malformed("a NumPy value has a ", data.type_name(), " as its data");
  return buffer_holding(std::string(data.as<Bytes>().view()));
}

Rebuilder::Made Rebuilder::numpy_dtype(const PickleNode& call) {
  const std::optional<npy::ArrayHeader> type = numpy_type(call);
  if (!type) return {};
  if (type->big_endian) shortfall_.changes.insert("big-endian dtypes as native ones");
  return DTypeValue{type->dtype, false};
}

Rebuilder::Made Rebuilder::numpy_scalar(const PickleNode& call) {
  const std::optional<npy::ArrayHeader> type = numpy_type(argument(call, 0));
  if (!type) return {};
  const TensorView element = type->view(numpy_data(argument(call, 1)), 0);
  Scalar scalar{element.dtype()};
  element.read(0, std::span(scalar.bytes).first(element.nbytes()));
  return scalar;
}

Rebuilder::Made Rebuilder::numpy_array(const PickleNode& call) {
  // One array under two names stays one.
  if (const auto found = arrays_.find(call.arguments);
      found != arrays_.end() && found->second.first == call.state)
    return found->second.second;
  const bool in_arguments = call.text.ends_with("_frombuffer");
  if (!in_arguments && call.state == nullptr) throw Malformed("a NumPy array has no contents");
  // A subclass may have a state of its own making.
  if (!in_arguments && (call.state->kind != Kind::tuple || call.state->items.size() != 5)) return {};
  std::optional<npy::ArrayHeader> header =
      numpy_type(in_arguments ? argument(call, 1) : item_of(*call.state, 2));
  if (!header) return {};
  header->shape = dims_of(in_arguments ? argument(call, 2) : item_of(*call.state, 1));
  header->fortran_order =
      in_arguments ? string_of(argument(call, 3)) == "F" : integer_of(item_of(*call.state, 3)) != 0;
  TensorView array = header->view(numpy_data(in_arguments ? argument(call, 0) : item_of(*call.state, 4)), 0);
  if (in_arguments && string_of(argument(call, 3)) == "K") {
    // The bytes are in C order, and the axes are then put in this one.
    const Dims order = dims_of(argument(call, 4));
    spend(order.size() / 8);
    if (array.reader() || order.size() != array.rank()) return {};
    Dims shape;
    Dims strides;
    for (const std::int64_t axis : order) {
      if (static_cast<std::size_t>(axis) >= order.size() || std::ranges::count(order, axis) != 1) return {};
      shape.push_back(array.shape()[static_cast<std::size_t>(axis)]);
      strides.push_back(array.strides()[static_cast<std::size_t>(axis)]);
    }
    array = TensorView(array.buffer(), 0, array.dtype(), shape, strides);
  }
  arrays_.insert_or_assign(call.arguments, std::pair(call.state, array));
  return array;
}

}  // namespace mstore::torch
