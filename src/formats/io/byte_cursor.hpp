#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/arithmetic.hpp"
#include "formats/io/refusal.hpp"
#include "formats/io/stretch.hpp"
#include "mstore/tensor.hpp"

namespace mstore {

/// Reads fields in order, little-endian at first, and throws `Malformed` at the end of the bytes.
class ByteCursor {
 public:
  /// `what` is the part being read, as in "its header".
  ByteCursor(Stretch bytes, std::string_view what, std::uint64_t position = 0) : bytes_(bytes), what_(what) {
    pass(position);
  }

  std::uint64_t position() const { return position_; }
  Stretch rest() const { return bytes_.substr(position_); }

  /// Moves past bytes without reading them.
  Stretch pass(std::uint64_t length) {
    if (!fits(position_, length, bytes_.size())) {
      add_saturating(length, position_);
      throw Malformed("it has ", bytes_.size(), " bytes, and needs ", length, " for ", what_);
    }
    position_ += length;
    return bytes_.substr(position_ - length, length);
  }
  std::string_view take(std::uint64_t length) { return pass(length).read(); }
  template <typename T>
  T number() {
    std::array<char, sizeof(T)> bytes{};
    take_number(std::as_writable_bytes(std::span(bytes)));
    return load_unaligned<T>(bytes.data());
  }
  /// Fills `out` with one number, little-endian.
  void take_number(std::span<std::byte> out) {
    std::memcpy(out.data(), take(out.size()).data(), out.size());
    if (big_endian_) std::ranges::reverse(out);
  }
  void set_big_endian() { big_endian_ = true; }
  /// Bytes that follow their length.
  template <typename Length>
  std::string_view counted() {
    return take(number<Length>());
  }

 private:
  Stretch bytes_;
  std::string_view what_;
  std::uint64_t position_ = 0;
  bool big_endian_ = false;
};

template <typename T>
void append_number(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// Bytes that a parser has decoded, for tensors to view.
inline Buffer buffer_holding(std::string bytes) {
  auto held = std::make_shared<std::string>(std::move(bytes));
  return {held, reinterpret_cast<std::byte*>(held->data()), held->size()};
}

}  // namespace mstore
