#include "tensor/far_view.hpp"

#include <atomic>

#include "base/arithmetic.hpp"

namespace mstore {
namespace {

/// From a range that Linux maps for no process that has not asked for it. It comes round after 16 PiB.
std::byte* stand_in_addresses(std::uint64_t size) {
  static constinit std::atomic<std::uint64_t> taken = 0;
  constexpr std::uint64_t first = std::uint64_t{1} << 55;
  return reinterpret_cast<std::byte*>(first + taken.fetch_add(round_up(size + 1, 64)) % (first / 2));
}

}  // namespace

FarStorage::FarStorage(std::uint64_t size) : size_(size), base_(stand_in_addresses(size)) {}

void FarView::read(std::uint64_t offset, std::span<std::byte> out) const {
  elements ? elements->read(offset, out) : placed->read(offset, out);
}

TensorView far_view(std::shared_ptr<const FarStorage> storage, std::uint64_t offset, DType dtype, Dims shape,
                    Dims strides, std::shared_ptr<const FarStorage> elements) {
  const auto view = std::make_shared<FarView>();
  view->placed.emplace(Buffer{owner_for(storage), storage->base(), storage->size()}, offset, dtype, shape,
                       std::move(strides));
  view->storage = std::move(storage);
  view->elements = std::move(elements);
  return TensorView::deferred(dtype, std::move(shape), view);
}

TensorView far_values(DType dtype, Dims shape, std::shared_ptr<const FarStorage> elements) {
  const auto view = std::make_shared<FarView>();
  view->elements = std::move(elements);
  return TensorView::deferred(dtype, std::move(shape), view);
}

const FarView* far_view_of(const TensorView& tensor) {
  const auto* view = dynamic_cast<const FarView*>(tensor.reader().get());
  if (view == nullptr || !view->placed) return view;
  // Another deferred tensor may have been given the same reader.
  return view->placed->dtype() == tensor.dtype() && view->placed->shape() == tensor.shape() ? view : nullptr;
}

void expect_read(const TensorView& tensor, std::uint64_t offset, std::uint64_t length) {
  const FarView* view = far_view_of(tensor);
  if (view == nullptr) return;
  if (view->elements) return view->elements->expect(offset, length);
  if (view->placed->contiguous()) view->storage->expect(view->placed->offset() + offset, length);
}

}  // namespace mstore
