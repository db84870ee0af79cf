#include "device_facade.hpp"

#include <stdexcept>

#include "api/part.hpp"
#include "api/sources.hpp"
#include "model/unread_tree.hpp"
#include "options.hpp"
#include "transform/unread_cast.hpp"

namespace mstore::facade {
namespace {

Tree* unread_part(const Model& model, const Options::Loading& chosen, std::uint64_t window_size) {
  Value tree = unread_tree(model, chosen.select, chosen.subtree, window_size);
  return new Tree{chosen.dtype ? cast_when_read(std::move(tree), *chosen.dtype) : std::move(tree)};
}

std::vector<TensorView*> tensors_in(Value& tree) {
  std::vector<TensorView*> tensors;
  for_each_leaf(tree, [&](const std::string& /*name*/, Value& leaf) {
    if (auto* tensor = leaf.get_if<TensorView>()) tensors.push_back(tensor);
  });
  return tensors;
}

}  // namespace

void Arrived::read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const {
  throw std::logic_error("a tensor that has been sent to a device is not read again");
}

Tree* load_unread(const PlaceHandle& place, const std::string& ref, const Value& options,
                  const Value& window_size) {
  const auto chosen = Options::read(options, &Options::for_loading);
  Model model =
      std::visit([&](const auto& held) { return held.open(ref, {chosen.opening.mode}); }, place.place);
  // A remote checks whatever it fetches, and a cache heals what is damaged.
  if (chosen.opening.verify && !std::holds_alternative<Remote>(place.place)) {
    const Globs selected = globs_within(model, chosen.subtree, chosen.select);
    if (const auto* cache = std::get_if<Cache>(&place.place); cache == nullptr) {
      require_sound(model, selected);
    } else if (!model.verify(selected).ok()) {
      model = cache->open(ref, chosen.opening);
    }
  }
  return unread_part(model, chosen, Options::natural(window_size, "window_size"));
}

Tree* load_file_unread(const Path& path, const Value& options) {
  const auto chosen = Options::read(options, &Options::for_loading);
  const Model model = open_path(path.bytes, chosen.opening.mode);
  if (chosen.opening.verify) require_sound(model, globs_within(model, chosen.subtree, chosen.select));
  return unread_part(model, chosen, 0);
}

Tree* tensors_unread(const ModelHandle& model, const Value& window_size) {
  return new Tree{unread_tensors(model.model, Options::natural(window_size, "window_size"))};
}

Tree* tree_of(const Value& value) {
  return new Tree{value};
}

UploadHandle::UploadHandle(Tree& tree)
    : tree_(std::move(tree.value)), leaves_(tensors_in(tree_)), layout_(leaves_) {}

Value UploadHandle::sizes() const {
  List sizes;
  for (const StorageData& array : layout_.arrays) sizes.items.emplace_back(array.size);
  return sizes;
}

void UploadHandle::send(const ScriptBus& bus) const {
  device::upload(layout_.arrays, *bus.bus, Context::begin(), bus.shape);
}

Tree* UploadHandle::placed() {
  layout_.arrays.clear();
  for (std::size_t i = 0; i < leaves_.size(); ++i) {
    const std::uint32_t number = layout_.tensor_of_leaf[i];
    TensorView marked = TensorView::deferred(leaves_[i]->dtype(), leaves_[i]->shape(),
                                             std::make_shared<Arrived>(number, layout_.tensors[number]));
    marked.set_traits(leaves_[i]->traits());
    *leaves_[i] = std::move(marked);
  }
  leaves_.clear();
  return new Tree{std::move(tree_)};
}

void send_elements(const Value& tensors, const ScriptBus& bus) {
  std::vector<StorageData> sources;
  for (const Value& tensor : tensors.as<List>().items)
    sources.push_back(device::elements_of(tensor.as<TensorView>()));
  device::upload(sources, *bus.bus, Context::begin(), bus.shape);
}

}  // namespace mstore::facade
