#include <algorithm>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "formats/mxnet/params.hpp"
#include "formats/mxnet/sparse.hpp"
#include "tree/names.hpp"

namespace mstore::mxnet {
namespace {

void write_shape(const Dims& shape, OutputFile& out) {
  out.write_number(static_cast<std::int32_t>(shape.size()));
  for (const std::int64_t length : shape) out.write_number(length);
}

void write_dtype(DType dtype, OutputFile& out) {
  const auto* const found = std::ranges::find(dtype_codes, dtype);
  if (found == dtype_codes.end()) throw ArgumentError(cat("MXNet has no ", info(dtype).name));
  out.write_number(static_cast<std::int32_t>(found - dtype_codes.begin()));
}

void write_layout(const Dims& shape, DType dtype, OutputFile& out) {
  write_shape(shape, out);
  constexpr std::array<std::int32_t, 2> first_cpu = {1, 0};
  out.write_number(first_cpu);
  write_dtype(dtype, out);
}

void write_sparse(const Sparse& sparse, OutputFile& out) {
  sparse.check();
  out.write_number(static_cast<std::int32_t>(sparse.type));
  write_shape(sparse.values.shape(), out);
  write_layout(sparse.shape, sparse.values.dtype(), out);
  for (const TensorView& indexes : sparse.indexes) {
    write_dtype(indexes.dtype(), out);
    write_shape(indexes.shape(), out);
  }
  out.write(sparse.values);
  for (const TensorView& indexes : sparse.indexes) out.write(indexes);
}

void write_record(const Value& value, bool numpy_shapes, OutputFile& out) {
  out.write_number(numpy_shapes ? record_v3 : record_v2);
  if (const auto* composite = value.get_if<Composite>()) {
    if (numpy_shapes)
      throw ArgumentError("it is sparse, and MXNet has none under the NumPy shapes that the model needs");
    return write_sparse(Sparse::from(*composite), out);
  }
  out.write_number(static_cast<std::int32_t>(StorageType::dense));
  if (value.is_none()) return out.write_number<std::int32_t>(numpy_shapes ? -1 : 0);
  const auto& tensor = value.as<TensorView>();
  write_layout(tensor.shape(), tensor.dtype(), out);
  out.write(tensor);
}

}  // namespace

void write_params(const ArrayList& list, OutputFile& out) {
  std::uint64_t bytes = 0;
  for (const Array& array : list.arrays) {
    for_each_leaf(array.value, [&](const std::string&, const Value& leaf) {
      if (const auto* tensor = leaf.get_if<TensorView>()) add_saturating(bytes, tensor->nbytes());
    });
  }
  out.expect(bytes);
  out.write_number(std::array<std::uint64_t, 3>{list_magic, 0, list.arrays.size()});
  for (const Array& array : list.arrays) {
    try {
      write_record(array.value, list.numpy_shapes, out);
    } catch (const ArgumentError& error) {
      throw UnsupportedError(cat("cannot write ", quote(array.name), " for MXNet: ", error.what(),
                                 "; convert it, or export to .mstore"));
    }
  }
  out.write_number<std::uint64_t>(list.named ? list.arrays.size() : 0);
  if (!list.named) return;
  for (const Array& array : list.arrays) {
    out.write_number<std::uint64_t>(array.name.size());
    out.write(array.name);
  }
}

}  // namespace mstore::mxnet
