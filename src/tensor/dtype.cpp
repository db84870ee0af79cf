#include "mstore/dtype.hpp"

#include <array>

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {
namespace {

using enum DTypeKind;

constexpr auto table = std::to_array<DTypeInfo>({
    {DType::boolean, "bool", boolean, 8},
    {DType::uint8, "uint8", unsigned_integer, 8},
    {DType::int8, "int8", signed_integer, 8},
    {DType::uint16, "uint16", unsigned_integer, 16},
    {DType::int16, "int16", signed_integer, 16},
    {DType::uint32, "uint32", unsigned_integer, 32},
    {DType::int32, "int32", signed_integer, 32},
    {DType::uint64, "uint64", unsigned_integer, 64},
    {DType::int64, "int64", signed_integer, 64},
    {DType::float16, "float16", floating, 16},
    {DType::bfloat16, "bfloat16", floating, 16},
    {DType::float32, "float32", floating, 32},
    {DType::float64, "float64", floating, 64},
    {DType::complex64, "complex64", complex, 64},
    {DType::complex128, "complex128", complex, 128},
    {DType::float8_e4m3fn, "float8_e4m3fn", floating, 8},
    {DType::float8_e4m3fnuz, "float8_e4m3fnuz", floating, 8},
    {DType::float8_e5m2, "float8_e5m2", floating, 8},
    {DType::float8_e5m2fnuz, "float8_e5m2fnuz", floating, 8},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", floating, 8},
    {DType::float8_e4m3, "float8_e4m3", floating, 8},
    {DType::float8_e3m4, "float8_e3m4", floating, 8},
    {DType::float8_e4m3b11fnuz, "float8_e4m3b11fnuz", floating, 8},
    {DType::float6_e2m3fn, "float6_e2m3fn", floating, 6},
    {DType::float6_e3m2fn, "float6_e3m2fn", floating, 6},
    {DType::float4_e2m1fn, "float4_e2m1fn", floating, 4},
});

}  // namespace

std::span<const DTypeInfo> dtypes() {
  return table;
}

const DTypeInfo& info(DType dtype) {
  const auto code = static_cast<std::size_t>(dtype);
  if (code >= table.size()) throw ArgumentError(cat("there is no dtype with the code ", code));
  return table[code];
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const DTypeInfo& entry : table) {
    if (entry.name == name) return entry.dtype;
  }
  return {};
}

}  // namespace mstore
