#include <map>

#include "base/arithmetic.hpp"
#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "model/arrangement.hpp"
#include "mstore/limits.hpp"
#include "mstore/transform.hpp"
#include "os/mapping.hpp"
#include "tensor/memory.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// The tensors of a tree, to be replaced in place.
struct TensorSlots {
  std::vector<TensorView*> tensors;
  /// These say where a sparse composite's values lie.
  std::vector<TensorView*> indices;

  void collect(Value& value, std::size_t depth = 0) {
    if (depth > limits::tree_depth)
      throw UnsupportedError(cat("the tree is nested deeper than the limit of ", limits::tree_depth));
    if (auto* tensor = value.get_if<TensorView>()) {
      tensors.push_back(tensor);
    } else if (const std::vector<Value>* items = items_of(value)) {
      for (const Value& item : *items) collect(const_cast<Value&>(item), depth + 1);
    } else if (const Dict* dict = members_of(value)) {
      for (const Member& member : dict->members) {
        collect(const_cast<Value&>(member.value), depth + 1);
        if (value.get_if<Composite>() != nullptr && is_index(member)) indices.push_back(tensors.back());
      }
    }
  }

  static bool is_index(const Member& part) {
    const std::string name = key_text(part.key);
    return part.value.get_if<TensorView>() != nullptr && (name.ends_with("indices") || name == "indptr");
  }
};

void grow(std::uint64_t& total, std::uint64_t more) {
  if ((total += more) > limits::tensor_bytes)
    throw UnsupportedError(cat("the result would pass the limit of ", limits::tensor_bytes, " bytes"));
}

Buffer lazy_zeros(std::uint64_t size) {
  // The allocator would clear recycled memory at once.
  if (size < (64 << 10)) return allocate(size, false);
  const auto mapping = os::Mapping::anonymous(size, false);
  return {mapping, mapping->data(), size, true};
}

}  // namespace

Value compact(const Value& tree) {
  Value result = tree;
  TensorSlots slots;
  slots.collect(result);
  const Arrangement arrangement = arrange(slots.tensors);

  struct Pool {
    std::uint64_t size = 0;
    std::size_t names = 0;
    Buffer buffer;
  };
  struct Copy {
    const TensorView* from;
    std::uint64_t start;
    std::uint64_t length;
    std::uint64_t destination;
  };
  constexpr std::uint64_t piece = 3 << 20;
  std::map<DType, Pool> pools;
  std::vector<std::uint64_t> offsets;
  std::vector<Copy> copies;
  std::uint64_t total = 0;
  for (const Arrangement::Tensor& tensor : arrangement.tensors) {
    const std::uint64_t size = tensor.view->nbytes();
    Pool& pool = pools[tensor.view->dtype()];
    grow(total, size);
    offsets.push_back(pool.size);
    pool.size += size;
  }
  for (const TensorView* tensor : slots.tensors) pools[tensor->dtype()].names += tensor->size() > 0 ? 1U : 0U;
  for (auto& [dtype, pool] : pools) {
    pool.buffer = allocate(pool.size, true);
    pool.buffer.shared = pool.names > 1;
  }

  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const TensorView* view = arrangement.tensors[i].view;
    for (std::uint64_t start = 0; start < view->nbytes(); start += piece)
      copies.push_back({view, start, std::min(piece, view->nbytes() - start), offsets[i] + start});
  }
  parallel_for(copies.size(), total, [&](std::size_t i) {
    const Copy& copy = copies[i];
    copy.from->read(copy.start, {pools.at(copy.from->dtype()).buffer.data + copy.destination, copy.length});
    report_progress({"compacting", total / copies.size() * i, total});
  });

  for (std::size_t i = 0; i < slots.tensors.size(); ++i) {
    TensorView& slot = *slots.tensors[i];
    const TensorTraits traits = slot.traits();
    slot = slot.size() == 0 ? TensorView::zeros(slot.dtype(), slot.shape())
                            : TensorView(pools[slot.dtype()].buffer, offsets[arrangement.tensor_of_leaf[i]],
                                         slot.dtype(), slot.shape());
    slot.set_traits(traits);
  }
  return result;
}

Value zeros_like(const Value& tree) {
  Value result = tree;
  TensorSlots slots;
  slots.collect(result);
  std::vector<TensorView> indices;
  indices.reserve(slots.indices.size());
  for (const TensorView* index : slots.indices) indices.push_back(index->clone());
  const Arrangement arrangement = arrange(slots.tensors);

  std::vector<std::size_t> names(arrangement.storages.size());
  for (const std::uint32_t tensor : arrangement.tensor_of_leaf) ++names[arrangement.tensors[tensor].storage];
  std::vector<std::uint64_t> starts;
  std::uint64_t total = 0;
  for (const StorageData& storage : arrangement.storages) {
    starts.push_back(total);
    grow(total, round_up(storage.size + 1, 64));
  }
  const Buffer zeros = lazy_zeros(total);

  // The arrangement points into the slots, so none is replaced until all are made.
  std::vector<TensorView> made;
  made.reserve(slots.tensors.size());
  for (std::size_t i = 0; i < slots.tensors.size(); ++i) {
    const TensorView& slot = *slots.tensors[i];
    const Arrangement::Tensor& place = arrangement.tensors[arrangement.tensor_of_leaf[i]];
    const Buffer buffer{zeros.owner, zeros.data + starts[place.storage],
                        arrangement.storages[place.storage].size, true, names[place.storage] > 1};
    made.emplace_back(buffer, place.offset, slot.dtype(), slot.shape(),
                      place.strides != nullptr ? *place.strides : Dims());
    made.back().set_traits({.torch = slot.traits().torch});
  }
  for (std::size_t i = 0; i < made.size(); ++i) *slots.tensors[i] = std::move(made[i]);
  for (std::size_t i = 0; i < indices.size(); ++i) *slots.indices[i] = std::move(indices[i]);
  return result;
}

}  // namespace mstore
