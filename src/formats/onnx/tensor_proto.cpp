#include "formats/onnx/tensor_proto.hpp"

#include <algorithm>
#include <array>

#include "base/arithmetic.hpp"
#include "formats/io/proto_reader.hpp"
#include "formats/io/refusal.hpp"
#include "tensor/layout.hpp"

namespace mstore::onnx {
namespace {

struct ElementType {
  std::uint64_t code;
  std::optional<DType> dtype;
  /// Where the values are when there is no raw_data.
  std::uint32_t list = tensor_field::int32_data;
  unsigned bits_without_dtype = 0;

  unsigned bits() const { return dtype ? info(*dtype).bits : bits_without_dtype; }
};

constexpr auto element_types = std::to_array<ElementType>({
    {1, DType::float32, tensor_field::float_data},
    {2, DType::uint8},
    {3, DType::int8},
    {4, DType::uint16},
    {5, DType::int16},
    {6, DType::int32},
    {7, DType::int64, tensor_field::int64_data},
    {9, DType::boolean},
    {10, DType::float16},
    {11, DType::float64, tensor_field::double_data},
    {12, DType::uint32, tensor_field::uint64_data},
    {13, DType::uint64, tensor_field::uint64_data},
    {14, DType::complex64, tensor_field::float_data},
    {15, DType::complex128, tensor_field::double_data},
    {16, DType::bfloat16},
    {17, DType::float8_e4m3fn},
    {18, DType::float8_e4m3fnuz},
    {19, DType::float8_e5m2},
    {20, DType::float8_e5m2fnuz},
    {21, {}, tensor_field::int32_data, 4},
    {22, {}, tensor_field::int32_data, 4},
    {23, DType::float4_e2m1fn},
    {24, DType::float8_e8m0fnu},
    {25, {}, tensor_field::int32_data, 2},
    {26, {}, tensor_field::int32_data, 2},
    {27, DType::float6_e2m3fn},
    {28, DType::float6_e3m2fn},
});

const ElementType* element_type(std::uint64_t code) {
  const auto* found = std::ranges::find(element_types, code, &ElementType::code);
  return found == element_types.end() ? nullptr : found;
}

}  // namespace

TensorProto::TensorProto(Stretch message) : whole(message) {
  for_each_field(message, [&](const Field& field) {
    switch (field.tag) {
      case tensor_field::raw_data: raw_data = field.payload; return;
      case tensor_field::external_data: {
        auto [key, value] = read_entry(field.payload);
        external_data[key] = std::move(value);
        return;
      }
      case tensor_field::data_location: external = field.number == 1; return;
      case tensor_field::float_data:
      case tensor_field::int32_data:
      case tensor_field::int64_data:
      case tensor_field::double_data:
      case tensor_field::uint64_data: return;
      case tensor_field::dims:
        for_each_varint(field.payload,
                        [&](std::uint64_t length) { dims.push_back(static_cast<std::int64_t>(length)); });
        break;
      case tensor_field::data_type: data_type = field.number; break;
      case tensor_field::name: name = field.payload.read(); break;
      default: segmented |= field.tag == tensor_field::segment;
    }
    description.text += field.whole.read();
  });
}

std::optional<HeldAs> TensorProto::held_as() const {
  const ElementType* type = element_type(data_type);
  if (type == nullptr || segmented) return {};
  const unsigned bits = type->bits();
  // A list of 6-bit values is not packed as their raw data is.
  if (bits == 6 && !raw_data && !external) return {};
  if (!checked_nbytes(bits < 8 ? DType::uint8 : type->dtype.value_or(DType::uint8), dims))
    throw Malformed("the tensor ", quote(name), " has a negative shape, or one past the limits");
  const std::uint64_t nbytes = divide_up(element_count(dims) * bits, 8);
  const std::uint64_t row = dims.empty() ? 1 : static_cast<std::uint64_t>(dims.back());
  if (type->dtype && row * bits % 8 == 0) return HeldAs{*type->dtype, dims, nbytes};
  return HeldAs{DType::uint8, {static_cast<std::int64_t>(nbytes)}, nbytes};
}

std::string TensorProto::decode_numbers() const {
  const ElementType& type = *element_type(data_type);
  const std::size_t width = divide_up(type.bits(), 8);
  std::string bytes;
  std::string scratch;
  for_each_field(whole, [&](const Field& field) {
    if (field.tag != type.list) return;
    if (field.tag == tensor_field::float_data || field.tag == tensor_field::double_data) {
      bytes += field.payload.read_once(scratch);
      return;
    }
    // Packed or not, a repeated field's payload is a run of varints.
    for_each_varint(field.payload, [&](std::uint64_t number) {
      if (type.dtype == DType::boolean) number = number != 0 ? 1 : 0;
      bytes.append(reinterpret_cast<const char*>(&number), width);
    });
  });
  return bytes;
}

std::optional<std::uint64_t> data_type_of(DType dtype) {
  const auto* found = std::ranges::find(element_types, std::optional(dtype), &ElementType::dtype);
  return found == element_types.end() ? std::nullopt : std::optional(found->code);
}

void add_external_location(Message& tensor, std::string_view location) {
  tensor.add_number(tensor_field::data_location, 1);
  tensor.add_entry(tensor_field::external_data, "location", location);
}

}  // namespace mstore::onnx
