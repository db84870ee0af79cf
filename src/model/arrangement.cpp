#include "model/arrangement.hpp"

#include <algorithm>
#include <memory_resource>
#include <stdexcept>
#include <unordered_map>

#include "model/grouping.hpp"
#include "tensor/backing.hpp"
#include "tensor/far_view.hpp"
#include "tensor/layout.hpp"

namespace mstore {
namespace {

constexpr std::uint32_t unassigned = UINT32_MAX;

const std::byte* at_address(std::uintptr_t address) {
  return reinterpret_cast<const std::byte*>(address);
}

/// A group's extent, with zeros wherever no member lies.
class MaskingReader final : public ByteReader {
 public:
  /// `backing` is null for ordinary memory.
  MaskingReader(const Group& group, std::vector<Footprint> members, const Backing* backing)
      : begin_(group.begin),
        origin_(group.begin - group.padding),
        members_(std::move(members)),
        backing_(backing) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::memset(out.data(), 0, out.size());
    const std::uintptr_t low = origin_ + offset;
    const std::uintptr_t high = low + out.size();
    // The padding may lie before the start of a file.
    const std::uintptr_t first = std::clamp(begin_, low, high);
    std::vector<std::byte> fetched(backing_ != nullptr ? high - first : 0);
    if (backing_ != nullptr) backing_->fetch(at_address(first), fetched);
    const std::byte* source = backing_ != nullptr ? fetched.data() : at_address(first);
    for (const Footprint& member : members_) {
      member.for_each_run(low, high, [&](std::uintptr_t from, std::uintptr_t to) {
        std::memcpy(out.data() + (from - low), source + (from - first), to - from);
      });
    }
  }

 private:
  std::uintptr_t begin_;
  std::uintptr_t origin_;
  std::vector<Footprint> members_;
  const Backing* backing_;
};

class GatheringReader final : public ByteReader {
 public:
  explicit GatheringReader(TensorView tensor) : tensor_(std::move(tensor)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override { tensor_.read(offset, out); }

 private:
  TensorView tensor_;
};

/// Tied tensors are one key.
struct Tie {
  static const void* place(const TensorView* view) {
    return view->reader() ? static_cast<const void*>(view->reader().get()) : view->data();
  }
  std::size_t operator()(const TensorView* view) const {
    std::size_t hash = std::hash<const void*>()(place(view));
    for (const std::int64_t length : view->shape()) hash = hash * 31 + static_cast<std::size_t>(length);
    return hash;
  }
  bool operator()(const TensorView* a, const TensorView* b) const {
    if (place(a) != place(b) || a->dtype() != b->dtype() || a->shape() != b->shape()) return false;
    for (std::size_t i = 0; i < a->rank(); ++i) {
      if (a->shape()[i] > 1 && a->strides()[i] != b->strides()[i]) return false;
    }
    return true;
  }
};

class Arranger {
 public:
  Arrangement run(std::span<const TensorView* const> leaves) {
    find_ties(leaves);
    const std::vector<Group> groups = find_groups(occupants_);
    std::vector<std::uint32_t> group_of(occupants_.size(), unassigned);
    for (std::uint32_t i = 0; i < groups.size(); ++i) {
      for (const std::uint32_t member : groups[i].members) group_of[member] = i;
    }
    std::vector<std::uint32_t> storage_of_group(groups.size(), unassigned);

    result_.storages.reserve(result_.tensors.size());
    std::size_t occupant = 0;
    for (Arrangement::Tensor& tensor : result_.tensors) {
      if (occupant == occupants_.size() || occupants_[occupant].tensor != tensor.view) {
        place_unaddressed(tensor);
      } else if (const std::uint32_t group = group_of[occupant++]; group != unassigned) {
        if (storage_of_group[group] == unassigned) storage_of_group[group] = add(storage_of(groups[group]));
        place(tensor, storage_of_group[group], groups[group].begin - groups[group].padding);
      } else {
        place_alone(tensor, occupants_[occupant - 1].footprint);
      }
    }
    for (Arrangement::Tensor& tensor : result_.tensors) {
      if (const auto found = far_leaves_.find(tensor.view); found != far_leaves_.end())
        tensor.view = found->second;
    }
    return std::move(result_);
  }

 private:
  void find_ties(std::span<const TensorView* const> leaves) {
    std::pmr::monotonic_buffer_resource memory;
    std::pmr::unordered_map<const TensorView*, std::uint32_t, Tie, Tie> known(leaves.size(), &memory);
    result_.tensors.reserve(leaves.size());
    occupants_.reserve(leaves.size());
    for (const TensorView* leaf : leaves) {
      auto index = static_cast<std::uint32_t>(result_.tensors.size());
      const bool empty = leaf->size() == 0;
      if (const FarView* far = far_view_of(*leaf); far != nullptr && far->placed && !empty) {
        far_leaves_.emplace(&*far->placed, leaf);
        leaf = &*far->placed;
      }
      if (!empty) index = known.try_emplace(leaf, index).first->second;
      result_.tensor_of_leaf.push_back(index);
      if (index < result_.tensors.size()) continue;
      result_.tensors.push_back({leaf});
      if (!empty && !leaf->reader()) occupants_.push_back({leaf, Footprint(*leaf)});
    }
  }

  std::uint32_t add(StorageData data) {
    result_.storages.push_back(std::move(data));
    return static_cast<std::uint32_t>(result_.storages.size() - 1);
  }

  const FarView* far_view_placed_as(const TensorView* view) const {
    const auto found = far_leaves_.find(view);
    return found != far_leaves_.end() ? far_view_of(*found->second) : nullptr;
  }

  /// The bytes between two addresses, among which `member` lies.
  StorageData bytes_between(const TensorView* member, std::uintptr_t begin, std::uintptr_t end) const {
    const FarView* far = far_view_placed_as(member);
    if (far == nullptr) return {end - begin, at_address(begin), nullptr};
    const std::uint64_t offset = far->storage->offset_of(at_address(begin));
    far->storage->expect(offset, end - begin);
    return {end - begin, nullptr, std::make_shared<FarRange>(far->storage, offset)};
  }

  StorageData storage_of(const Group& group) const {
    const std::uint64_t size = group.end - group.begin + group.padding;
    StorageData whole = bytes_between(occupants_[group.members[0]].tensor, group.begin, group.end);
    if (group.solid && group.padding == 0) return whole;
    std::vector<Footprint> members;
    for (const std::uint32_t member : group.members) members.push_back(occupants_[member].footprint);
    const Backing* backing = backing_of(occupants_[group.members[0]].tensor->buffer().owner);
    return {size, nullptr, std::make_shared<MaskingReader>(group, std::move(members), backing)};
  }

  static void place(Arrangement::Tensor& tensor, std::uint32_t storage, std::uintptr_t origin) {
    tensor.storage = storage;
    tensor.offset = reinterpret_cast<std::uintptr_t>(tensor.view->data()) - origin;
    tensor.strides = &tensor.view->strides();
  }

  void place_alone(Arrangement::Tensor& tensor, const Footprint& footprint) {
    if (footprint.solid()) {
      return place(tensor, add(bytes_between(tensor.view, footprint.begin(), footprint.end())),
                   footprint.begin());
    }
    // Gathered in C order, but what was broadcast stays so.
    const TensorView& view = *tensor.view;
    Dims shape = view.shape();
    for (std::size_t i = 0; i < shape.size(); ++i) shape[i] = view.strides()[i] == 0 ? 1 : shape[i];
    auto strides = std::make_unique<Dims>(contiguous_strides(shape));
    for (std::size_t i = 0; i < shape.size(); ++i) (*strides)[i] = shape[i] == 1 ? 0 : (*strides)[i];
    const TensorView distinct =
        TensorView::borrow(view.data(), view.dtype(), shape, view.strides(), view.buffer().owner);
    if (const FarView* far = far_view_placed_as(&view);
        far != nullptr && far->elements && shape == view.shape()) {
      tensor.storage = add(all_of(far->elements));
    } else {
      tensor.storage = add({distinct.nbytes(), nullptr, std::make_shared<GatheringReader>(distinct)});
    }
    tensor.strides = strides.get();
    result_.new_strides.push_back(std::move(strides));
  }

  static StorageData all_of(const std::shared_ptr<const FarStorage>& storage) {
    storage->expect(0, storage->size());
    return {storage->size(), nullptr, std::make_shared<FarRange>(storage, 0)};
  }

  void place_unaddressed(Arrangement::Tensor& tensor) {
    if (const FarView* far = far_view_of(*tensor.view); far != nullptr && !far->placed) {
      tensor.storage = add(all_of(far->elements));
      return;
    }
    const auto* carried = dynamic_cast<const CarriedView*>(tensor.view->reader().get());
    if (carried == nullptr || tensor.view->size() == 0) {
      tensor.storage = add({tensor.view->nbytes(), nullptr, tensor.view->reader()});
      return;
    }
    const auto [known, fresh] = carried_storages_.try_emplace(carried->storage.get());
    if (fresh) known->second = add(*carried->storage);
    tensor.storage = known->second;
    tensor.offset = carried->offset;
    tensor.strides = &carried->strides;
  }

  Arrangement result_;
  std::vector<Occupant> occupants_;
  /// By their `FarView::placed`, which stands in for them meanwhile.
  std::unordered_map<const TensorView*, const TensorView*> far_leaves_;
  std::unordered_map<const StorageData*, std::uint32_t> carried_storages_;
};

}  // namespace

void CarriedView::read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const {
  throw std::logic_error("a carried tensor is read through its storage");
}

Arrangement arrange(std::span<const TensorView* const> leaves) {
  return Arranger().run(leaves);
}

}  // namespace mstore
