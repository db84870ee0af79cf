#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

// Messages between the ranks of one job, which run the same code and trust each other. None is ever stored.
namespace mstore::sharded {

template <typename T>
concept PlainData = std::is_trivially_copyable_v<T>;

class WireWriter {
 public:
  template <PlainData T>
  void put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <PlainData T>
  void put_list(const std::vector<T>& values) {
    put_text(text_of(std::as_bytes(std::span(values))));
  }
  void put_text(std::string_view text) {
    put<std::uint64_t>(text.size());
    bytes_ += text;
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

class WireReader {
 public:
  /// `bytes` must outlive it.
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <PlainData T>
  T get() {
    return load_unaligned<T>(next(sizeof(T)).data());
  }
  template <PlainData T>
  std::vector<T> get_list() {
    const std::span<const std::byte> bytes = bytes_of(get_text());
    std::vector<T> values(bytes.size() / sizeof(T));
    std::ranges::copy(bytes.first(values.size() * sizeof(T)), reinterpret_cast<std::byte*>(values.data()));
    return values;
  }
  std::string_view get_text() { return next(get<std::uint64_t>()); }
  bool at_end() const { return rest_.empty(); }

 private:
  std::string_view next(std::uint64_t length) {
    if (length > rest_.size())
      throw Error("a message from another rank is cut short; every rank must run the same release of mstore");
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace mstore::sharded
