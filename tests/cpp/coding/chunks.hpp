#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "coding/element.hpp"

namespace mstore::test {

using Chunk = std::vector<std::byte>;

/// The same on every machine, and quick even unoptimised.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : state_(seed * 0xD1342543DE82EF95) {}

  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
    return mixed ^ mixed >> 31;
  }
  std::size_t below(std::size_t limit) { return bits() % limit; }

  /// Nearly normal, with a deviation of 1.
  double bell() {
    const std::uint64_t four = bits();
    const auto sum =
        static_cast<double>((four & 65535) + (four >> 16 & 65535) + (four >> 32 & 65535) + (four >> 48));
    return (sum + static_cast<double>(bits() >> 11) * 0x1p-53 - 131070.5) / 37837;
  }

  Chunk noise(std::size_t size) {
    Chunk made(size);
    std::byte* bytes = made.data();
    for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<std::byte>(bits());
    return made;
  }

 private:
  std::uint64_t state_;
};

/// Cuts off what does not fit. Integers count in steps of 1/1000.
inline std::uint64_t bits_as(coding::Element element, double value) {
  if (!element.is_float()) return static_cast<std::uint64_t>(static_cast<std::int64_t>(value * 1000));
  const auto wide = std::bit_cast<std::uint64_t>(element.width == 1 ? value * 64 : value);
  const unsigned fraction_bits = element.bits() - 1 - element.exponent_bits;
  const auto exponent = static_cast<std::int64_t>(wide >> 52 & 2047) - 1023 + element.exponent_mask() / 2;
  const std::uint64_t sign = wide >> 63 << (element.bits() - 1);
  if (exponent <= 0) return sign;
  return sign | static_cast<std::uint64_t>(exponent) << fraction_bits | wide << 12 >> (64 - fraction_bits);
}

struct Weights {
  std::uint64_t seed = 0;
  /// The deviation of what training added. That of the weights is 0.02.
  double moved = 0;
  /// Percentages.
  unsigned trained = 100;
  unsigned pruned = 0;

  Chunk as(DType dtype, std::size_t size) const {
    const auto element = coding::Element::of(dtype);
    Dice dice(seed);
    Chunk made(size + 8);
    for (std::size_t at = 0; at < size; at += element.width) {
      const double start = 0.02 * dice.bell();
      const double step = moved * dice.bell();
      const double value = start + (dice.below(100) < trained ? step : 0);
      const std::uint64_t bits = dice.below(100) < pruned ? 0 : bits_as(element, value);
      std::memcpy(made.data() + at, &bits, sizeof bits);
    }
    // No room to spare, so that the sanitiser sees a read past the end.
    return {made.data(), made.data() + size};
  }
};

}  // namespace mstore::test
