#include "mstore/tensor.hpp"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "tensor/backing.hpp"
#include "tensor/layout.hpp"
#include "tensor/memory.hpp"
#include "tensor/numbers.hpp"

namespace mstore {
namespace {

std::string describe(DType dtype, const Dims& shape) {
  return cat("a ", info(dtype).name, " tensor of shape ", shape_text(shape));
}

}  // namespace

TensorView::TensorView(DType dtype, Dims shape, Dims strides)
    : shape_(std::move(shape)), strides_(std::move(strides)), dtype_(dtype) {
  if (shape_.size() > limits::rank) {
    throw UnsupportedError(
        cat("a tensor has ", shape_.size(), " dimensions, and the limit is ", limits::rank));
  }
  if (!checked_nbytes(dtype, shape_)) {
    throw UnsupportedError(cat(describe(dtype, shape_),
                               " cannot be held: lengths must not be negative, and the",
                               " size must be whole bytes and at most ", limits::tensor_bytes));
  }
  if (strides_.empty()) strides_ = contiguous_strides(shape_);
}

TensorView::TensorView(Buffer buffer, std::uint64_t offset, DType dtype, Dims shape, Dims strides)
    : TensorView(dtype, std::move(shape), std::move(strides)) {
  if (!view_fits(dtype, shape_, strides_, offset, buffer.size)) {
    throw ArgumentError(cat(describe(dtype, shape_), " with strides ", shape_text(strides_), " at offset ",
                            offset, " does not fit a buffer of ", buffer.size, " bytes"));
  }
  buffer_ = std::move(buffer);
  offset_ = offset;
}

TensorView TensorView::borrow(const void* data, DType dtype, Dims shape, Dims strides,
                              std::shared_ptr<const void> owner, const void* identity) {
  TensorView view(dtype, std::move(shape), std::move(strides));
  const std::optional<Extent> extent = checked_extent(dtype, view.shape_, view.strides_);
  if (!extent) {
    throw UnsupportedError(cat(describe(dtype, view.shape_), " cannot have the strides ",
                               shape_text(view.strides_), "; make it contiguous"));
  }
  auto* first = static_cast<std::byte*>(const_cast<void*>(data));
  view.buffer_ = {.owner = std::move(owner),
                  .data = first + extent->low,
                  .size = static_cast<std::uint64_t>(extent->high - extent->low),
                  .identity = identity};
  view.offset_ = static_cast<std::uint64_t>(-extent->low);
  return view;
}

TensorView TensorView::zeros(DType dtype, Dims shape) {
  TensorView view(dtype, std::move(shape), {});
  view.buffer_ = allocate(view.nbytes(), false);
  return view;
}

TensorView TensorView::deferred(DType dtype, Dims shape, std::shared_ptr<const ByteReader> reader) {
  if (!reader) throw ArgumentError("a deferred tensor needs a reader");
  TensorView view(dtype, std::move(shape), {});
  view.reader_ = std::move(reader);
  return view;
}

std::uint64_t TensorView::size() const {
  return element_count(shape_);
}

std::uint64_t TensorView::nbytes() const {
  return size() * info(dtype_).bits / 8;
}

bool TensorView::contiguous() const {
  return is_contiguous(shape_, strides_);
}

std::byte* TensorView::typed_data(DType expected, bool writing, bool flat) const {
  const auto refuse = [&](const std::string& cause) {
    throw ArgumentError(cat(describe(dtype_, shape_), cause));
  };
  if (expected != dtype_) refuse(cat(" cannot be read as ", info(expected).name));
  if (reader_) refuse(" is deferred and has no address; clone it");
  if (writing && !buffer_.writable)
    refuse(" is read-only; use a const element type, or open with Mode::private_");
  if (flat && !contiguous()) refuse(" is not contiguous; use elements(), or clone it");
  if (reinterpret_cast<std::uintptr_t>(data()) % (info(dtype_).size() / component_count(dtype_)) != 0) {
    refuse(" is not aligned; clone it");
  }
  return buffer_.data + offset_;
}

void TensorView::read(std::uint64_t offset, std::span<std::byte> out) const {
  const std::size_t size = info(dtype_).size();
  if (!fits(offset, out.size(), nbytes()) || offset % size != 0 || out.size() % size != 0) {
    throw ArgumentError(
        cat(out.size(), " bytes from ", offset, " are not whole elements of ", describe(dtype_, shape_)));
  }
  if (out.empty()) return;
  if (reader_) return reader_->read(offset, out);
  const Backing* backing = backing_of(buffer_.owner);
  if (contiguous()) {
    if (backing != nullptr) return backing->fetch(data() + offset, out);
    std::memcpy(out.data(), data() + offset, out.size());
    return;
  }
  Dims byte_strides(rank());
  for (std::size_t i = 0; i < rank(); ++i) {
    byte_strides[i] = shape_[i] > 1 ? strides_[i] * static_cast<std::int64_t>(size) : 0;
  }
  if (backing != nullptr) return gather(*backing, data(), size, shape_, byte_strides, offset / size, out);
  gather(data(), size, shape_, byte_strides, offset / size, out);
}

TensorView TensorView::clone() const {
  TensorView copy(allocate(nbytes(), true), 0, dtype_, shape_);
  read(0, {copy.buffer_.data, nbytes()});
  copy.traits_ = traits_;
  return copy;
}

TensorView TensorView::to_float() const {
  if (component_count(dtype_) != 1)
    throw ArgumentError(cat(describe(dtype_, shape_), " has no float32 form"));
  TensorView floats(allocate(size() * sizeof(float), true), 0, DType::float32, shape_);
  float* out = floats.span<float>().data();
  for (NumberReader reader(*this); reader.next();) {
    for (const double value : reader.components()) *out++ = static_cast<float>(value);
  }
  floats.traits_ = traits_;
  return floats;
}

}  // namespace mstore
