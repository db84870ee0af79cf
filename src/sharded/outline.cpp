#include "sharded/outline.hpp"

#include <algorithm>
#include <stdexcept>

#include "tree/decoder.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"

namespace mstore::sharded {
namespace {

struct UnreadTensor final : ByteReader {
  explicit UnreadTensor(std::uint32_t number) : entry(number) {}
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    throw std::logic_error("an outline's tensor is read through its source");
  }

  std::uint32_t entry;
};

std::optional<std::uint32_t> entry_of(const Value& value) {
  const auto* tensor = value.get_if<TensorView>();
  if (tensor == nullptr) return {};
  return static_cast<const UnreadTensor&>(*tensor->reader()).entry;
}

}  // namespace

Outline::Outline(std::shared_ptr<Source> source) : source_(std::move(source)) {
  const Description& description = source_->description();
  tree_ = decode_tree(description, {}, [&](std::uint32_t entry) {
    TensorView tensor = TensorView::deferred(DType::uint8, {0}, std::make_shared<UnreadTensor>(entry));
    tensor.set_traits(traits_from(description.entry(entry).traits()));
    has_torch_tensors_ |= tensor.traits().torch;
    return Value(std::move(tensor));
  });
  if (tree_.get_if<Dict>() == nullptr || !is_taken_apart(tree_))
    throw ArgumentError(cat(description.subject(), " is not a dict, as a state dict is; read it with load"));
  TreePath path;
  add_children(tree_, path);
}

bool Outline::is_tensor(const Value& value) const {
  const auto* tensor = value.get_if<TensorView>();
  return tensor != nullptr && (tensor->traits().torch || !has_torch_tensors_);
}

bool Outline::is_taken_apart(const Value& value) const {
  if (const auto* dict = value.get_if<Dict>()) return record_type(*dict) == nullptr || is_dict_record(*dict);
  const auto* list = value.get_if<List>();
  return list != nullptr && std::ranges::any_of(list->items, [&](const Value& item) {
           return is_tensor(item) || item.get_if<Composite>() != nullptr || is_taken_apart(item);
         });
}

void Outline::add_children(const Value& value, TreePath& path) {
  const auto add = [&](Key key, const Value& child) {
    path.push_back(std::move(key));
    items_.push_back({path, entry_of(child), !is_tensor(child), is_taken_apart(child), &child});
    if (items_.back().is_container) add_children(child, path);
    path.pop_back();
  };
  if (const auto* list = value.get_if<List>()) {
    for (std::int64_t position = 0; const Value& item : list->items) add(position++, item);
  } else if (const std::optional<RecordView> record = view_record(value.as<Dict>())) {
    for (const Member* member : record->members) add(key_text(member->key), member->value);
  } else {
    for (const Member& member : value.as<Dict>().members) add(key_text(member.key), member.value);
  }
}

std::vector<Value> Outline::values(std::span<const std::uint64_t> positions) const {
  std::vector<Value> values;
  for (const std::uint64_t position : positions) values.push_back(*items_.at(position).value);
  std::vector<Value*> tensors;
  std::vector<std::uint32_t> entries;
  for (Value& value : values) {
    for_each_leaf(value, [&](const std::string&, Value& leaf) {
      if (leaf.get_if<TensorView>() != nullptr) entries.push_back(*entry_of(*tensors.emplace_back(&leaf)));
    });
  }
  if (source_->is_remote()) source_->fetch_entries(entries);
  for (std::size_t i = 0; i < tensors.size(); ++i) *tensors[i] = source_->copy_of(entries[i]);
  return values;
}

}  // namespace mstore::sharded
