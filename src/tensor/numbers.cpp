#include "tensor/numbers.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "base/arithmetic.hpp"

namespace mstore {
namespace {

/// Which bit patterns are not finite numbers.
enum class Specials : std::uint8_t { ieee, nan_all_ones, nan_negative_zero, none };

struct FloatFormat {
  int exponent_bits, mantissa_bits, bias;
  Specials specials;
};

constexpr double nan = std::numeric_limits<double>::quiet_NaN();

double decode_bits(FloatFormat format, unsigned bits) {
  const unsigned sign_bit = 1U << (format.exponent_bits + format.mantissa_bits);
  const unsigned magnitude = bits & (sign_bit - 1);
  const unsigned mantissa = magnitude & ((1U << format.mantissa_bits) - 1);
  const int exponent = static_cast<int>(magnitude >> format.mantissa_bits);
  const double sign = (bits & sign_bit) != 0 ? -1 : 1;
  if (format.specials == Specials::nan_all_ones && magnitude == sign_bit - 1) return nan;
  if (format.specials == Specials::nan_negative_zero && bits == sign_bit) return nan;
  if (format.specials == Specials::ieee && exponent == (1 << format.exponent_bits) - 1) {
    return mantissa == 0 ? sign * std::numeric_limits<double>::infinity() : nan;
  }
  // A format with no mantissa has neither zero nor subnormals.
  const bool subnormal = exponent == 0 && format.mantissa_bits > 0;
  return sign * std::ldexp(subnormal ? mantissa : mantissa + (1U << format.mantissa_bits),
                           (subnormal ? 1 : exponent) - format.bias - format.mantissa_bits);
}

/// The value of every bit pattern of a float with 16 bits or fewer.
const std::vector<float>& values_of(DType dtype) {
  static const auto& tables = *[] {
    using enum Specials;
    const std::map<DType, FloatFormat> formats = {
        {DType::float16, {5, 10, 15, ieee}},
        {DType::bfloat16, {8, 7, 127, ieee}},
        {DType::float8_e4m3fn, {4, 3, 7, nan_all_ones}},
        {DType::float8_e4m3fnuz, {4, 3, 8, nan_negative_zero}},
        {DType::float8_e5m2, {5, 2, 15, ieee}},
        {DType::float8_e5m2fnuz, {5, 2, 16, nan_negative_zero}},
        {DType::float8_e8m0fnu, {8, 0, 127, nan_all_ones}},
        {DType::float8_e4m3, {4, 3, 7, ieee}},
        {DType::float8_e3m4, {3, 4, 3, ieee}},
        {DType::float8_e4m3b11fnuz, {4, 3, 11, nan_negative_zero}},
        {DType::float6_e2m3fn, {2, 3, 1, none}},
        {DType::float6_e3m2fn, {3, 2, 3, none}},
        {DType::float4_e2m1fn, {2, 1, 1, none}},
    };
    std::map<DType, std::vector<float>> all;
    for (const auto& [type, format] : formats) {
      std::vector<float>& values = all[type];
      for (unsigned bits = 0; bits < 1U << info(type).bits; ++bits) {
        values.push_back(static_cast<float>(decode_bits(format, bits)));
      }
    }
    return new auto(std::move(all));
  }();
  return tables.at(dtype);
}

template <typename T>
void decode_native(const std::byte* bytes, std::span<double> out) {
  for (std::size_t i = 0; i < out.size(); ++i)
    out[i] = static_cast<double>(load_unaligned<T>(bytes + i * sizeof(T)));
}

void decode_small_float(DType dtype, const std::byte* bytes, std::span<double> out) {
  const std::vector<float>& values = values_of(dtype);
  const unsigned bits = info(dtype).bits;
  for (std::size_t i = 0; i < out.size(); ++i) {
    const std::size_t first = i * bits / 8;
    const unsigned shift = i * bits % 8;
    auto pattern = static_cast<unsigned>(bytes[first]);
    if (shift + bits > 8) pattern |= static_cast<unsigned>(bytes[first + 1]) << 8;
    out[i] = values[(pattern >> shift) & ((1U << bits) - 1)];
  }
}

void negate_integer(std::span<std::byte> bytes) {
  unsigned carry = 1;
  for (std::byte& byte : bytes) {
    carry += static_cast<unsigned>(~byte);
    byte = static_cast<std::byte>(carry);
    carry >>= 8;
  }
}

}  // namespace

unsigned component_count(DType dtype) {
  return info(dtype).kind == DTypeKind::complex ? 2 : 1;
}

void decode(DType dtype, const std::byte* bytes, std::span<double> out) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8: return decode_native<std::uint8_t>(bytes, out);
    case DType::int8: return decode_native<std::int8_t>(bytes, out);
    case DType::uint16: return decode_native<std::uint16_t>(bytes, out);
    case DType::int16: return decode_native<std::int16_t>(bytes, out);
    case DType::uint32: return decode_native<std::uint32_t>(bytes, out);
    case DType::int32: return decode_native<std::int32_t>(bytes, out);
    case DType::uint64: return decode_native<std::uint64_t>(bytes, out);
    case DType::int64: return decode_native<std::int64_t>(bytes, out);
    case DType::float32:
    case DType::complex64: return decode_native<float>(bytes, out);
    case DType::float64:
    case DType::complex128: return decode_native<double>(bytes, out);
    default: return decode_small_float(dtype, bytes, out);
  }
}

Value plain_number(const Scalar& scalar) {
  if (scalar.dtype == DType::int64) return load_unaligned<std::int64_t>(scalar.bytes.data());
  if (scalar.dtype == DType::uint64) return load_unaligned<std::uint64_t>(scalar.bytes.data());
  std::array<double, 2> parts{};
  decode(scalar.dtype, scalar.bytes.data(), std::span(parts).first(component_count(scalar.dtype)));
  switch (info(scalar.dtype).kind) {
    case DTypeKind::boolean: return parts[0] != 0;
    case DTypeKind::floating: return parts[0];
    case DTypeKind::complex: return List{{parts[0], parts[1]}};
    default: return static_cast<std::int64_t>(parts[0]);
  }
}

void apply(Conversion conversion, DType dtype, std::span<std::byte> bytes) {
  if (!conversion.swap_bytes && !conversion.conjugate && !conversion.negate) return;
  const DTypeKind kind = info(dtype).kind;
  const std::size_t size = info(dtype).size() / component_count(dtype);
  for (std::size_t i = 0; i < bytes.size() / size; ++i) {
    const std::span<std::byte> component = bytes.subspan(i * size, size);
    if (conversion.swap_bytes) std::reverse(component.begin(), component.end());
    const bool imaginary = kind == DTypeKind::complex && i % 2 == 1;
    if (conversion.negate == (conversion.conjugate && imaginary)) continue;
    if (kind == DTypeKind::floating || kind == DTypeKind::complex) {
      component.back() ^= std::byte{0x80};
    } else {
      negate_integer(component);
    }
  }
}

bool NumberReader::next() {
  const std::size_t count = std::min<std::uint64_t>(left_, 16384);
  if (count == 0) return false;
  bytes_.resize(count * info(tensor_.dtype()).bits / 8);
  components_.resize(count * component_count(tensor_.dtype()));
  tensor_.read(offset_, bytes_);
  decode(tensor_.dtype(), bytes_.data(), components_);
  offset_ += bytes_.size();
  left_ -= count;
  return true;
}

}  // namespace mstore
