#pragma once

#include <cstdint>
#include <optional>

#include "mstore/dtype.hpp"

namespace mstore::coding {

/// All that the codings know of a dtype.
struct Element {
  static constexpr unsigned most_exponent_bits = 11;

  /// In bytes: 1, 2, 4 or 8.
  unsigned width = 1;
  /// Those below the sign, or 0 for an integer.
  unsigned exponent_bits = 0;

  constexpr bool is_float() const { return exponent_bits != 0; }
  constexpr unsigned bits() const { return 8 * width; }
  constexpr unsigned exponent_mask() const { return (1U << exponent_bits) - 1; }
  constexpr std::uint8_t stored() const { return static_cast<std::uint8_t>(exponent_bits << 4 | width); }

  static constexpr std::optional<Element> from_stored(std::uint8_t byte) {
    const Element element{byte & 15U, static_cast<unsigned>(byte >> 4)};
    const bool known = element.width == 1 || element.width == 2 || element.width == 4 || element.width == 8;
    const bool fits = element.exponent_bits < element.bits() && element.exponent_bits <= most_exponent_bits;
    return known && fits ? std::optional(element) : std::nullopt;
  }

  static constexpr Element of(DType dtype) {
    switch (dtype) {
      case DType::boolean:
      case DType::uint8:
      case DType::int8:
      // These have no sign, or do not fill a byte.
      case DType::float8_e8m0fnu:
      case DType::float6_e2m3fn:
      case DType::float6_e3m2fn:
      case DType::float4_e2m1fn: return {1, 0};
      case DType::uint16:
      case DType::int16: return {2, 0};
      case DType::uint32:
      case DType::int32: return {4, 0};
      case DType::uint64:
      case DType::int64: return {8, 0};
      case DType::float8_e3m4: return {1, 3};
      case DType::float8_e4m3:
      case DType::float8_e4m3fn:
      case DType::float8_e4m3fnuz:
      case DType::float8_e4m3b11fnuz: return {1, 4};
      case DType::float8_e5m2:
      case DType::float8_e5m2fnuz: return {1, 5};
      case DType::float16: return {2, 5};
      case DType::bfloat16: return {2, 8};
      case DType::float32:
      case DType::complex64: return {4, 8};
      case DType::float64:
      case DType::complex128: return {8, 11};
    }
    return {};
  }
};

}  // namespace mstore::coding
