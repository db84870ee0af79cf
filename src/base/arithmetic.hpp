#pragma once

#include <cstdint>
#include <cstring>

namespace mstore {

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t step) {
  return value / step + (value % step != 0 ? 1 : 0);
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) {
  return divide_up(value, step) * step;
}

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t step) {
  return value - value % step;
}

/// Whether `length` items from `offset` lie within `size`, without overflowing.
constexpr bool fits(std::uint64_t offset, std::uint64_t length, std::uint64_t size) {
  return offset <= size && length <= size - offset;
}

template <typename T>
T load_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Adds up sizes that broadcast views can take past 64 bits.
constexpr void add_saturating(std::uint64_t& total, std::uint64_t more) {
  total = total + more < total ? UINT64_MAX : total + more;
}

}  // namespace mstore
