#include "formats/torch/storage.hpp"

#include <map>

#include "formats/io/input.hpp"
#include "formats/torch/arguments.hpp"
#include "mstore/limits.hpp"
#include "tensor/layout.hpp"

namespace mstore::torch {
namespace {

/// torch's are numbers. Each use of a storage compares its key.
constexpr std::size_t longest_storage_key = 256;

std::uint64_t bytes_in(std::int64_t count, DType dtype) {
  if (count < 0 || static_cast<std::uint64_t>(count) > limits::tensor_bytes)
    throw Malformed("a storage has the size or offset ", count);
  return static_cast<std::uint64_t>(count) * info(dtype).size();
}

}  // namespace

std::optional<DType> storage_dtype(std::string_view global) {
  static const auto& classes = *new std::map<std::string_view, DType>{
      {"FloatStorage", DType::float32},
      {"DoubleStorage", DType::float64},
      {"HalfStorage", DType::float16},
      {"BFloat16Storage", DType::bfloat16},
      {"LongStorage", DType::int64},
      {"IntStorage", DType::int32},
      {"ShortStorage", DType::int16},
      {"CharStorage", DType::int8},
      {"ByteStorage", DType::uint8},
      {"BoolStorage", DType::boolean},
      {"ComplexFloatStorage", DType::complex64},
      {"ComplexDoubleStorage", DType::complex128},
      {"QInt8Storage", DType::int8},
      {"QUInt8Storage", DType::uint8},
      {"QInt32Storage", DType::int32},
      {"QUInt4x2Storage", DType::uint8},
      {"QUInt2x4Storage", DType::uint8},
      {"UntypedStorage", DType::uint8},
  };
  const std::string_view module = global.substr(0, global.rfind('.'));
  if (module != "torch" && module != "torch.cuda" && module != "torch.storage") return {};
  const auto found = classes.find(global.substr(global.rfind('.') + 1));
  return found == classes.end() ? std::nullopt : std::optional(found->second);
}

std::optional<DType> named_dtype(std::string_view global) {
  if (global == "torch.float4_e2m1fn_x2") return DType::float4_e2m1fn;
  const std::optional<DType> dtype =
      global.starts_with("torch.") ? dtype_named(global.substr(6)) : std::nullopt;
  return dtype && !info(*dtype).packed() ? dtype : std::nullopt;
}

bool is_storage(const PickleNode& node) {
  if (node.kind != PickleNode::Kind::persistent) return false;
  const std::vector<PickleNode*>& id = node.arguments->items;
  return id.size() > 1 && id[0]->text == "storage" && storage_dtype(id[1]->text);
}

StorageId::StorageId(const PickleNode& persistent) {
  const PickleNode& id = *of_kind(persistent, PickleNode::Kind::persistent, "a storage").arguments;
  const std::optional<DType> element = storage_dtype(item_of(id, 1).text);
  if (string_of(item_of(id, 0)) != "storage" || !element)
    throw Malformed("its pickle refers to something outside it that is not a storage");
  dtype = *element;
  if (item_of(id, 1).text.ends_with("4x2Storage")) packed_dtype = "quint4x2";
  if (item_of(id, 1).text.ends_with("2x4Storage")) packed_dtype = "quint2x4";
  key = string_of(item_of(id, 2));
  if (key.size() > longest_storage_key) throw Malformed("a storage has a key of ", key.size(), " bytes");
  nbytes = view_size = bytes_in(integer_of(item_of(id, 4)), dtype);
  if (id.items.size() > 5 && id.items[5]->kind != PickleNode::Kind::none) {
    view_offset = bytes_in(integer_of(item_of(*id.items[5], 1)), dtype);
    view_size = bytes_in(integer_of(item_of(*id.items[5], 2)), dtype);
  }
}

Buffer Storages::buffer(const StorageId& id) const {
  Buffer whole = find(id.key);
  if (whole.size != id.nbytes || !fits(id.view_offset, id.view_size, whole.size))
    throw Malformed("the storage ", quote(id.key), " has ", whole.size, " bytes, and should have ",
                    id.nbytes);
  whole.identity = whole.data;
  whole.data += id.view_offset;
  whole.size = id.view_size;
  return whole;
}

TensorView Storages::view(const StorageId& id, DType dtype, std::int64_t offset, Dims shape, Dims strides,
                          Conversion conversion) const {
  const Buffer memory = buffer(id);
  if (strides.size() != shape.size() || !checked_nbytes(info(dtype).packed() ? DType::uint8 : dtype, shape))
    throw Malformed("a tensor has a malformed shape or strides, or is past the limits");
  const bool empty = element_count(shape) == 0;
  if (info(dtype).packed()) {
    // torch counts pairs of these.
    if (shape.empty() || !is_contiguous(shape, strides))
      throw Unholdable("a 4-bit tensor is a scalar or is not contiguous; save it as a contiguous array");
    shape.back() *= 2;
  }
  if (empty || info(dtype).packed()) strides = contiguous_strides(shape);
  const std::uint64_t start = empty ? 0 : bytes_in(offset, dtype);
  if (!view_fits(dtype, shape, strides, start, memory.size))
    throw Malformed("a tensor of shape ", shape_text(shape), " does not fit the storage ", quote(id.key));

  TensorView tensor(memory, start, dtype, shape, strides);
  conversion.swap_bytes = big_endian && info(dtype).size() > 1;
  if (!empty && !info(dtype).packed() && (conversion.swap_bytes || conversion.conjugate || conversion.negate))
    tensor = converted_input(tensor, conversion);
  tensor.set_traits({.torch = true});
  return tensor;
}

}  // namespace mstore::torch
