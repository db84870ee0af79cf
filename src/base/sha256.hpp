#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace mstore {

/// What decides whether bytes from another machine are the bytes that were meant.
struct Sha256 {
  std::array<std::uint8_t, 32> bytes{};

  static Sha256 of(std::span<const std::byte> data);
  /// Takes 64 digits, in lower case.
  static std::optional<Sha256> parse(std::string_view hex);
  std::string hex() const;

  bool operator==(const Sha256&) const = default;
  auto operator<=>(const Sha256&) const = default;
};

/// For bytes that come in parts.
class Sha256Stream {
 public:
  Sha256Stream();

  Sha256Stream& add(std::span<const std::byte> data);
  /// Once.
  Sha256 finish();

 private:
  alignas(8) std::array<std::byte, 112> state_;
};

}  // namespace mstore

template <>
struct std::hash<mstore::Sha256> {
  std::size_t operator()(const mstore::Sha256& sum) const noexcept {
    // All of it, since a remote may claim hashes that agree in any part.
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(sum.bytes.data()), sum.bytes.size()});
  }
};
