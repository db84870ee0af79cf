#include "model/carried_tree.hpp"

#include <set>

#include "tree/decoder.hpp"
#include "tree/names.hpp"

namespace mstore {

CarriedTree::CarriedTree(Source& base)
    : base_(base),
      readers_(base.description().tensors.size()),
      storages_(base.description().storages.size()) {
  tree = decode_tree(base.description(), {}, [&](std::uint32_t entry) { return Value(carry(entry)); });
}

void CarriedTree::recut_partial_storages() {
  const Description& description = base_.description();
  std::vector<std::uint32_t> survivors(description.storages.size());
  std::vector<bool> counted(description.tensors.size());
  for_each_carried([&](TensorView&, std::uint32_t tensor) {
    if (!counted[tensor]) ++survivors[description.tensors[tensor].storage()];
    counted[tensor] = true;
  });
  std::set<std::uint32_t> partial;
  for_each_carried([&](TensorView& view, std::uint32_t tensor) {
    const TensorRecord record = description.tensor(tensor);
    if (survivors[record.storage] == description.storage(record.storage).tensors()) return;
    const TensorTraits traits = view.traits();
    view = base_.view(record.first_entry);
    view.set_traits(traits);
    partial.insert(record.storage);
  });
  // Their bytes get new hashes, which would bless any damage.
  const Source::Check check = base_.check(std::vector(partial.begin(), partial.end()));
  if (!check.damaged.empty()) throw CorruptError(check.damaged.begin()->second);
}

TensorView CarriedTree::carry(std::uint32_t entry) {
  const fb::Entry& leaf = base_.description().entry(entry);
  const TensorRecord record = base_.description().tensor(leaf.tensor());
  std::shared_ptr<CarriedView>& reader = readers_[leaf.tensor()];
  if (!reader) {
    if (!storages_[record.storage])
      storages_[record.storage] = std::make_shared<StorageData>(base_.data(record.storage));
    reader = std::make_shared<CarriedView>();
    reader->storage = storages_[record.storage];
    reader->offset = record.offset;
    reader->strides.assign(record.strides.begin(), record.strides.end());
    tensor_of_[reader.get()] = leaf.tensor();
  }
  TensorView view = TensorView::deferred(record.dtype, {record.shape.begin(), record.shape.end()}, reader);
  view.set_traits(traits_from(leaf.traits()));
  return view;
}

void CarriedTree::for_each_carried(const std::function<void(TensorView&, std::uint32_t tensor)>& visit) {
  for_each_leaf(tree, [&](const std::string&, Value& leaf) {
    auto* view = leaf.get_if<TensorView>();
    const auto found = view != nullptr ? tensor_of_.find(view->reader().get()) : tensor_of_.end();
    if (found != tensor_of_.end()) visit(*view, found->second);
  });
}

}  // namespace mstore
