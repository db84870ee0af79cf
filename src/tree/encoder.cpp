#include "tree/encoder.hpp"

#include <bit>
#include <memory_resource>
#include <unordered_set>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "tree/names.hpp"

namespace mstore {

std::vector<const TensorView*> TreeEncoder::encode(const Value& value, const Key* key) {
  const std::size_t node_count = nodes.size();
  const std::size_t entry_count = entries.size();
  const std::size_t text_size = text.size();
  leaves_.clear();
  path_.clear();
  depth_ = 0;
  plain_role_ = {};
  try {
    key != nullptr ? add_member(*key, value) : add_value(value, {});
  } catch (...) {
    nodes.resize(node_count);
    entries.resize(entry_count);
    text.resize(text_size);
    throw;
  }
  return std::move(leaves_);
}

std::vector<fb::Node> TreeEncoder::encode_metadata(const Dict& metadata) {
  for (const Member& member : metadata.members) {
    if (!std::holds_alternative<std::string>(member.key)) {
      throw UnsupportedError(cat("the metadata key ", key_text(member.key), " is not a string"));
    }
  }
  Dict plain;
  plain.members = metadata.members;
  std::vector<fb::Node> tree = std::exchange(nodes, {});
  add_plain(std::move(plain), "metadata");
  return std::exchange(nodes, std::move(tree));
}

void TreeEncoder::refuse(const std::string& cause) const {
  const std::string place = depth_ == 0 ? "the root" : quote(path_);
  throw UnsupportedError(
      cat("cannot save ", place, plain_role_.empty() ? "" : " in ", plain_role_, ": ", cause));
}

std::uint32_t TreeEncoder::add_text(std::string_view more) {
  if (text.size() + more.size() > limits::text_bytes) {
    refuse(cat("names and strings pass the limit of ", limits::text_bytes,
               " bytes; save large data as tensors or files"));
  }
  text += more;
  return static_cast<std::uint32_t>(text.size() - more.size());
}

void TreeEncoder::add_node(fb::Kind kind, std::uint64_t payload, Label label) {
  if (nodes.size() >= limits::tree_nodes)
    refuse(cat("the tree passes the limit of ", limits::tree_nodes, " values"));
  // A tensor's key is the tail of its flat name, which has just been added.
  if (kind != fb::Kind::Tensor) add_text(std::string_view(path_).substr(path_.size() - label.length));
  nodes.emplace_back(payload, static_cast<std::uint32_t>(text.size() - label.length),
                     static_cast<std::uint16_t>(label.length), kind, label.kind);
}

void TreeEncoder::add_string(fb::Kind kind, std::string_view bytes, Label label) {
  add_node(kind, add_text(bytes) | std::uint64_t{bytes.size()} << 32, label);
}

void TreeEncoder::add_value(const Value& value, Label label) {
  std::visit([&](const auto& held) { add(held, label); }, value.variant());
}

void TreeEncoder::add_child(const Value& value, fb::KeyKind kind, std::string_view key) {
  const std::size_t parent_length = path_.size();
  if (depth_++ > 0) path_ += '/';
  path_ += key;
  if (depth_ > limits::tree_depth) refuse(cat("it is nested deeper than the limit of ", limits::tree_depth));
  if (path_.size() > limits::name_bytes)
    refuse(cat("its name passes the limit of ", limits::name_bytes, " bytes"));
  add_value(value, {kind, kind == fb::KeyKind::None ? 0 : key.size()});
  --depth_;
  path_.resize(parent_length);
}

void TreeEncoder::add_member(const Key& key, const Value& value) {
  const auto* name = std::get_if<std::string>(&key);
  if (name == nullptr) return add_child(value, fb::KeyKind::Int, key_text(key));
  if (!is_utf8(*name)) refuse(cat("the key ", quote(*name), " is not UTF-8"));
  add_child(value, fb::KeyKind::Str, *name);
}

void TreeEncoder::add_members(const Dict& dict) {
  const auto hash = [](const Key* key) { return std::hash<Key>()(*key); };
  const auto equal = [](const Key* a, const Key* b) { return *a == *b; };
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_set<const Key*, decltype(hash), decltype(equal)> seen(dict.members.size(), &memory);
  for (const Member& member : dict.members) {
    if (!seen.insert(&member.key).second)
      refuse(cat("it has the key ", quote(key_text(member.key)), " twice"));
    add_member(member.key, member.value);
  }
}

void TreeEncoder::add_plain(const Value& value, std::string_view role) {
  const std::string_view outer = std::exchange(plain_role_, role);
  // Below the root this counts as a level, so that such values cannot nest without limit.
  const std::size_t level = nodes.empty() ? 0 : 1;
  depth_ += level;
  if (depth_ > limits::tree_depth) refuse(cat("it is nested deeper than the limit of ", limits::tree_depth));
  add_value(value, {});
  depth_ -= level;
  plain_role_ = outer;
}

void TreeEncoder::add(std::monostate /*none*/, Label label) {
  add_node(fb::Kind::None, 0, label);
}

void TreeEncoder::add(bool value, Label label) {
  add_node(fb::Kind::Bool, value ? 1 : 0, label);
}

void TreeEncoder::add(std::int64_t value, Label label) {
  add_node(fb::Kind::Int, static_cast<std::uint64_t>(value), label);
}

void TreeEncoder::add(const BigInt& value, Label label) {
  // One number has one encoding: the shortest.
  std::string bytes = value.bytes;
  const auto sign_of = [](char top) { return (top & 0x80) != 0 ? '\xff' : '\0'; };
  while (bytes.size() > 1 && bytes.back() == sign_of(bytes[bytes.size() - 2])) bytes.pop_back();
  if (bytes.size() > 8) return add_string(fb::Kind::BigInt, bytes, label);
  bytes.resize(8, bytes.empty() ? '\0' : sign_of(bytes.back()));
  add(load_unaligned<std::int64_t>(bytes.data()), label);
}

void TreeEncoder::add(double value, Label label) {
  add_node(fb::Kind::Float, std::bit_cast<std::uint64_t>(value), label);
}

void TreeEncoder::add(const std::string& value, Label label) {
  if (!is_utf8(value)) refuse("the string is not UTF-8; save it as bytes");
  add_string(fb::Kind::Str, value, label);
}

void TreeEncoder::add(const Bytes& value, Label label) {
  add_string(fb::Kind::Bytes, value.view(), label);
}

void TreeEncoder::add(const Scalar& value, Label label) {
  std::string bytes(1, static_cast<char>(value.dtype));
  bytes += text_of(std::span(value.bytes).first(info(value.dtype).size()));
  add_string(fb::Kind::Scalar, bytes, label);
}

void TreeEncoder::add(const DTypeValue& value, Label label) {
  add_node(fb::Kind::DType, static_cast<std::uint64_t>(info(value.dtype).dtype) | (value.torch ? 256U : 0U),
           label);
}

void TreeEncoder::add(const TensorView& value, Label label) {
  if (!plain_role_.empty()) refuse("only plain values may go there, and this is a tensor");
  if (entries.size() >= limits::tensors)
    refuse(cat("the model passes the limit of ", limits::tensors, " tensors"));
  entries.emplace_back(add_text(path_), 0, static_cast<std::uint16_t>(path_.size()),
                       traits_bits(value.traits()));
  add_node(fb::Kind::Tensor, entries.size() - 1, label);
  leaves_.push_back(&value);
}

void TreeEncoder::add_items(fb::Kind kind, const std::vector<Value>& items, Label label) {
  add_node(kind, items.size(), label);
  for (std::size_t i = 0; i < items.size(); ++i) add_child(items[i], fb::KeyKind::None, cat(i));
}

void TreeEncoder::add(const List& value, Label label) {
  add_items(fb::Kind::List, value.items, label);
}

void TreeEncoder::add(const Tuple& value, Label label) {
  add_items(fb::Kind::Tuple, value.items, label);
}

void TreeEncoder::add(const Dict& value, Label label) {
  const fb::Kind plain_kind = value.ordered ? fb::Kind::OrderedDict : fb::Kind::Dict;
  add_node(value.state_metadata ? fb::Kind::StateDict : plain_kind, value.members.size(), label);
  if (value.state_metadata) add_plain(*value.state_metadata, "a state dict's _metadata");
  add_members(value);
}

void TreeEncoder::add(const Composite& value, Label label) {
  if (!plain_role_.empty()) refuse("only plain values may go there, and this is a composite");
  for (const Member& part : value.parts.members) {
    if (!std::holds_alternative<std::string>(part.key) || part.value.get_if<TensorView>() == nullptr) {
      refuse(cat("a composite's parts are tensors with string keys, and ", quote(key_text(part.key)),
                 " is not"));
    }
  }
  add_node(fb::Kind::Composite, value.parts.members.size(), label);
  add_plain(value.kind, "a composite's kind");
  Dict attrs;
  attrs.members = value.attrs.members;
  add_plain(std::move(attrs), "a composite's attrs");
  add_members(value.parts);
}

}  // namespace mstore
