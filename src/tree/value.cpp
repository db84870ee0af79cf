#include "mstore/value.hpp"

#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

template <typename T>
bool same(const T& a, const T& b) {
  return a == b;
}

bool same(const double& a, const double& b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b);
}

bool same(const TensorView& a, const TensorView& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  constexpr std::uint64_t step = 256 << 10;
  std::vector<std::byte> left;
  std::vector<std::byte> right;
  for (std::uint64_t offset = 0; offset < a.nbytes(); offset += step) {
    left.resize(std::min(step, a.nbytes() - offset));
    right.resize(left.size());
    a.read(offset, left);
    b.read(offset, right);
    if (text_of(left) != text_of(right)) return false;
  }
  return true;
}

bool same(const List& a, const List& b) {
  return a.items == b.items;
}

bool same(const Tuple& a, const Tuple& b) {
  return a.items == b.items;
}

bool same(const Dict& a, const Dict& b) {
  const bool same_state = a.state_metadata && b.state_metadata ? *a.state_metadata == *b.state_metadata
                                                               : a.state_metadata == b.state_metadata;
  return same_state && std::ranges::equal(a.members, b.members, [](const Member& x, const Member& y) {
           return x.key == y.key && x.value == y.value;
         });
}

bool same(const Composite& a, const Composite& b) {
  return a.kind == b.kind && same(a.parts, b.parts) && same(a.attrs, b.attrs);
}

}  // namespace

Dict::Dict() = default;

Dict::Dict(std::initializer_list<Member> initial) : members(initial) {}

const Value* Dict::find(const Key& key) const {
  const auto found = std::ranges::find(members, key, &Member::key);
  return found == members.end() ? nullptr : &found->value;
}

Value* Dict::find(const Key& key) {
  return const_cast<Value*>(std::as_const(*this).find(key));
}

void Dict::set(Key key, Value value) {
  if (Value* existing = find(key)) {
    *existing = std::move(value);
  } else {
    append(std::move(key), std::move(value));
  }
}

void Dict::append(Key key, Value value) {
  members.push_back({std::move(key), std::move(value)});
}

const Value& Value::operator[](const Key& key) const {
  if (const std::vector<Value>* items = items_of(*this)) {
    const auto* index = std::get_if<std::int64_t>(&key);
    if (index != nullptr && static_cast<std::size_t>(*index) < items->size()) {
      return (*items)[static_cast<std::size_t>(*index)];
    }
  } else if (const Dict* dict = members_of(*this)) {
    if (const Value* member = dict->find(key)) return *member;
  }
  throw NotFoundError(cat("this ", type_name(), " has no ", quote(key_text(key))));
}

std::string_view Value::type_name() const {
  constexpr std::array<std::string_view, std::variant_size_v<Variant>> names = {
      "None",   "bool",  "int",    "int",  "float", "str",  "bytes",
      "scalar", "dtype", "tensor", "list", "tuple", "dict", "composite"};
  return names[value_.index()];
}

void Value::wrong_type() const {
  throw ArgumentError(cat("found a value of type ", type_name(), " where another type is needed"));
}

void Value::set_unsigned(std::uint64_t number) {
  if (number <= INT64_MAX) {
    value_ = static_cast<std::int64_t>(number);
  } else {
    value_ = BigInt{std::string(reinterpret_cast<const char*>(&number), sizeof number) + '\0'};
  }
}

bool operator==(const Value& a, const Value& b) {
  return std::visit(
      [&]<typename T>(const T& left) {
        const T* right = b.get_if<T>();
        return right != nullptr && same(left, *right);
      },
      a.variant());
}

}  // namespace mstore
