#pragma once

#include <memory>
#include <vector>

#include "model/source.hpp"
#include "sharded/offer.hpp"

namespace mstore::sharded {

/// A model's tree as the items that ranks ask for, with no tensor read. Dicts are taken apart, and so are
/// lists with a dict or a tensor in them. Any other value is one item.
class Outline {
 public:
  struct Item {
    TreePath path;
    /// Its entry, if it is one tensor.
    std::optional<std::uint32_t> entry;
    /// Beside torch's tensors, a NumPy array counts as a value.
    bool is_value = true;
    /// It is a dict or a list that has been taken apart, and the items in it follow.
    bool is_container = false;
    const Value* value = nullptr;
  };

  explicit Outline(std::shared_ptr<Source> source);
  Outline(const Outline&) = delete;
  Outline& operator=(const Outline&) = delete;

  const std::vector<Item>& items() const { return items_; }
  /// These items' values, with copies of their tensors.
  std::vector<Value> values(std::span<const std::uint64_t> positions) const;

 private:
  bool is_tensor(const Value& value) const;
  bool is_taken_apart(const Value& value) const;
  void add_children(const Value& value, TreePath& path);

  std::shared_ptr<Source> source_;
  bool has_torch_tensors_ = false;
  Value tree_;
  std::vector<Item> items_;
};

}  // namespace mstore::sharded
