#pragma once

#include <string>
#include <vector>

#include "mstore/value.hpp"
#include "tree/tables.hpp"

namespace mstore {

/// Turns values into the nodes, entries and text of a description, refusing what breaks a rule or a limit.
class TreeEncoder {
 public:
  std::vector<fb::Node> nodes;
  /// Their tensors are left for the caller to number.
  std::vector<fb::Entry> entries;
  std::string text;

  /// Appends a value, as the root or under a key of it, and returns its tensors. A refusal changes nothing.
  std::vector<const TensorView*> encode(const Value& value, const Key* key);
  /// Encodes metadata into a list of its own.
  std::vector<fb::Node> encode_metadata(const Dict& metadata);
  std::uint32_t add_text(std::string_view more);

 private:
  struct Label {
    fb::KeyKind kind = fb::KeyKind::None;
    /// The key is this many bytes at the end of the path.
    std::size_t length = 0;
  };

  [[noreturn]] void refuse(const std::string& cause) const;
  void add_node(fb::Kind kind, std::uint64_t payload, Label label);
  void add_string(fb::Kind kind, std::string_view bytes, Label label);
  void add_value(const Value& value, Label label);
  void add_child(const Value& value, fb::KeyKind kind, std::string_view key);
  void add_member(const Key& key, const Value& value);
  void add_members(const Dict& dict);
  void add_plain(const Value& value, std::string_view role);

  void add(std::monostate none, Label label);
  void add(bool value, Label label);
  void add(std::int64_t value, Label label);
  void add(const BigInt& value, Label label);
  void add(double value, Label label);
  void add(const std::string& value, Label label);
  void add(const Bytes& value, Label label);
  void add(const Scalar& value, Label label);
  void add(const DTypeValue& value, Label label);
  void add(const TensorView& value, Label label);
  void add(const List& value, Label label);
  void add(const Tuple& value, Label label);
  void add(const Dict& value, Label label);
  void add(const Composite& value, Label label);
  void add_items(fb::Kind kind, const std::vector<Value>& items, Label label);

  std::vector<const TensorView*> leaves_;
  std::string path_;
  std::size_t depth_ = 0;
  /// Set while encoding something that may hold no tensor.
  std::string_view plain_role_;
};

}  // namespace mstore
