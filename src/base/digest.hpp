#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace mstore {

/// 128 bits: an XXH3 hash, or a random id.
struct Digest {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  static Digest of(std::span<const std::byte> bytes);
  static Digest random();
  static std::optional<Digest> parse(std::string_view hex);

  /// As `xxh128sum` prints it.
  std::string hex() const;

  bool operator==(const Digest&) const = default;
  auto operator<=>(const Digest&) const = default;
};

}  // namespace mstore

template <>
struct std::hash<mstore::Digest> {
  std::size_t operator()(const mstore::Digest& digest) const noexcept { return digest.low; }
};
