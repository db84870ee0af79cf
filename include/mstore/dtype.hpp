#pragma once

#include <complex>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "mstore/export.hpp"

namespace mstore {

/// Element types. The numbers are stored in files, so new types go at the end.
enum class DType : std::uint8_t {
  boolean,
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  uint64,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float8_e4m3,
  float8_e3m4,
  float8_e4m3b11fnuz,
  float6_e2m3fn,
  float6_e3m2fn,
  float4_e2m1fn,
};

enum class DTypeKind : std::uint8_t { boolean, unsigned_integer, signed_integer, floating, complex };

struct DTypeInfo {
  DType dtype;
  /// NumPy's spelling, or that of ml_dtypes.
  std::string_view name;
  DTypeKind kind;
  unsigned bits;

  /// Types under 8 bits are packed from the lowest bit up, and are always contiguous.
  constexpr bool packed() const { return bits < 8; }
  /// Bytes per element; 1 for a packed type.
  constexpr unsigned size() const { return packed() ? 1 : bits / 8; }
};

/// Every type, in the order of `DType`. The table lives as long as the process.
MSTORE_API std::span<const DTypeInfo> dtypes();
MSTORE_API const DTypeInfo& info(DType dtype);
MSTORE_API std::optional<DType> dtype_named(std::string_view name);

/// The `DType` of a C++ arithmetic or complex type.
template <typename T>
constexpr DType dtype_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_integral_v<U>) {
    constexpr int first = sizeof(U) == 1 ? 1 : sizeof(U) == 2 ? 3 : sizeof(U) == 4 ? 5 : 7;
    return static_cast<DType>(first + (std::is_signed_v<U> ? 1 : 0));
  } else if constexpr (std::is_same_v<U, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<U, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<U, std::complex<float>>) {
    return DType::complex64;
  } else {
    static_assert(std::is_same_v<U, std::complex<double>>, "this type has no DType");
    return DType::complex128;
  }
}

}  // namespace mstore
