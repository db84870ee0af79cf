#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "mstore/tensor.hpp"

namespace mstore {

class Value;
struct Member;

/// An immutable byte string. Copies share it.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(std::string bytes) {
    auto held = std::make_shared<const std::string>(std::move(bytes));
    view_ = *held;
    owner_ = std::move(held);
  }
  /// Bytes that `owner` keeps alive.
  Bytes(std::string_view view, std::shared_ptr<const void> owner) : owner_(std::move(owner)), view_(view) {}

  std::string_view view() const { return view_; }
  bool operator==(const Bytes& other) const { return view_ == other.view_; }

 private:
  std::shared_ptr<const void> owner_;
  std::string_view view_;
};

/// An integer outside the range of int64, in little-endian two's complement.
struct BigInt {
  std::string bytes;
  bool operator==(const BigInt&) const = default;
};

/// A NumPy scalar: one element, in the leading bytes.
struct Scalar {
  DType dtype = DType::float64;
  std::array<std::byte, 16> bytes{};
  bool operator==(const Scalar&) const = default;
};

/// A dtype as a value, such as `torch.float16` in a checkpoint.
struct DTypeValue {
  DType dtype = DType::float32;
  bool torch = false;
  bool operator==(const DTypeValue&) const = default;
};

using Key = std::variant<std::string, std::int64_t>;

struct List {
  std::vector<Value> items;
};

struct Tuple {
  std::vector<Value> items;
};

/// Members in the order given. Keys must be distinct when the tree is saved.
struct MSTORE_API Dict {
  Dict();
  Dict(std::initializer_list<Member> initial);
  // Defined below, once `Member` is complete; clang would otherwise define them too early.
  Dict(const Dict& other);
  Dict(Dict&& other) noexcept;
  Dict& operator=(const Dict& other);
  Dict& operator=(Dict&& other) noexcept;
  ~Dict();

  /// Null if there is no such key. Linear in the number of members.
  const Value* find(const Key& key) const;
  Value* find(const Key& key);
  /// Replaces the member with this key, or adds one at the end.
  void set(Key key, Value value);
  /// Adds a member without looking for its key.
  void append(Key key, Value value);

  std::vector<Member> members;
  /// Python loads it as an `OrderedDict`.
  bool ordered = false;
  /// The `_metadata` attribute of a torch state dict: plain values only.
  std::shared_ptr<const Value> state_metadata;
};

/// One logical tensor held as several: sparse or quantised.
struct Composite {
  std::string kind;
  /// Tensors, by string keys.
  Dict parts;
  /// Plain values.
  Dict attrs;
};

/// A tree, or a part of one. Copying it copies the structure and shares the tensors' memory.
/// Const calls are thread-safe.
class MSTORE_API Value {
 public:
  using Variant = std::variant<std::monostate, bool, std::int64_t, BigInt, double, std::string, Bytes, Scalar,
                               DTypeValue, TensorView, List, Tuple, Dict, Composite>;

  /// None.
  Value() = default;
  template <typename T>
    requires(!std::integral<std::remove_cvref_t<T>> && !std::same_as<std::remove_cvref_t<T>, Value> &&
             std::constructible_from<Variant, T>)
  Value(T&& value) : value_(std::forward<T>(value)) {}
  template <std::integral T>
  Value(T number) {
    if constexpr (std::same_as<T, bool>) {
      value_ = number;
    } else if constexpr (std::is_unsigned_v<T> && sizeof(T) == 8) {
      set_unsigned(number);
    } else {
      value_ = static_cast<std::int64_t>(number);
    }
  }

  bool is_none() const { return value_.index() == 0; }
  /// Null if the value is of another type.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&value_);
  }
  template <typename T>
  T* get_if() {
    return std::get_if<T>(&value_);
  }
  /// Throws `ArgumentError` if the value is of another type.
  template <typename T>
  const T& as() const {
    if (const T* value = get_if<T>()) return *value;
    wrong_type();
  }
  template <typename T>
  T& as() {
    if (T* value = get_if<T>()) return *value;
    wrong_type();
  }
  /// A dict's member or a sequence's item. Throws `NotFoundError` if there is none.
  const Value& operator[](const Key& key) const;

  const Variant& variant() const { return value_; }
  /// "dict", "tensor", "float" and so on.
  std::string_view type_name() const;

 private:
  [[noreturn]] void wrong_type() const;
  void set_unsigned(std::uint64_t number);

  Variant value_;
};

struct Member {
  Key key;
  Value value;
};

inline Dict::Dict(const Dict& other) = default;
inline Dict::Dict(Dict&& other) noexcept = default;
inline Dict& Dict::operator=(const Dict& other) = default;
inline Dict& Dict::operator=(Dict&& other) noexcept = default;
inline Dict::~Dict() = default;

/// Deep equality. Tensors compare by dtype, shape and bytes, and floats by their bits.
MSTORE_API bool operator==(const Value& a, const Value& b);

}  // namespace mstore
