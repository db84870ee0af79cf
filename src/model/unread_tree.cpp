#include "model/unread_tree.hpp"

#include <unordered_map>

#include "model/chunk_windows.hpp"
#include "model/source.hpp"
#include "tensor/far_view.hpp"
#include "tensor/footprint.hpp"
#include "tree/decoder.hpp"
#include "tree/subtree.hpp"

namespace mstore {
namespace {

class UnreadStorage final : public FarStorage {
 public:
  UnreadStorage(std::shared_ptr<const Source> source, std::shared_ptr<ChunkWindows> windows,
                std::uint32_t storage)
      : FarStorage(source->description().storage(storage).size()),
        source_(std::move(source)),
        windows_(std::move(windows)),
        storage_(storage) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    windows_ ? windows_->read(storage_, offset, out) : source_->read_unchecked(storage_, offset, out);
  }

 private:
  std::shared_ptr<const Source> source_;
  std::shared_ptr<ChunkWindows> windows_;
  std::uint32_t storage_;
};

class UnreadViews {
 public:
  UnreadViews(const Model& model, std::uint64_t window_size)
      : source_(ModelAccess::source(model)),
        windows_(source_->is_remote() ? std::make_shared<ChunkWindows>(source_, window_size) : nullptr) {}

  TensorView of_entry(std::uint32_t entry) {
    const auto& record = source_->description().entry(entry);
    auto known = tensors_.find(record.tensor());
    if (known == tensors_.end())
      known = tensors_.emplace(record.tensor(), of(source_->description().tensor(record.tensor()))).first;
    TensorView view = known->second;
    view.set_traits(traits_from(record.traits()));
    return view;
  }

 private:
  TensorView of(const TensorRecord& record) {
    std::shared_ptr<const FarStorage>& storage = storages_[record.storage];
    if (!storage) storage = std::make_shared<UnreadStorage>(source_, windows_, record.storage);
    TensorView view =
        far_view(storage, record.offset, record.dtype, {record.shape.begin(), record.shape.end()},
                 {record.strides.begin(), record.strides.end()});
    if (windows_ && view.size() > 0) {
      const TensorView& placed = *far_view_of(view)->placed;
      const Footprint footprint(placed);
      const std::uint64_t start = footprint.begin() - reinterpret_cast<std::uintptr_t>(storage->base());
      windows_->want({record.storage, start, footprint.end() - footprint.begin()}, placed.contiguous());
    }
    return view;
  }

  std::shared_ptr<const Source> source_;
  std::shared_ptr<ChunkWindows> windows_;
  std::unordered_map<std::uint32_t, std::shared_ptr<const FarStorage>> storages_;
  /// Tied names have one reader.
  std::unordered_map<std::uint32_t, TensorView> tensors_;
};

}  // namespace

Value unread_tree(const Model& model, const Globs& select, const std::string& subtree,
                  std::uint64_t window_size) {
  const Description& description = ModelAccess::source(model)->description();
  if (!subtree.empty()) {
    const Subtree part(description, subtree);
    return part.cut_from(unread_tree(model, part.widen(select), "", window_size));
  }
  UnreadViews views(model, window_size);
  return decode_tree(description, select, [&](std::uint32_t entry) { return Value(views.of_entry(entry)); });
}

Dict unread_tensors(const Model& model, std::uint64_t window_size) {
  const Description& description = ModelAccess::source(model)->description();
  UnreadViews views(model, window_size);
  Dict tensors;
  for (std::uint32_t entry = 0; entry < description.entries.size(); ++entry)
    tensors.append(std::string(description.name(entry)), views.of_entry(entry));
  return tensors;
}

}  // namespace mstore
