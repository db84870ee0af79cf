#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "mstore/dtype.hpp"
#include "mstore/error.hpp"

namespace mstore {

using Dims = std::vector<std::int64_t>;

/// Memory that tensors view. Copies share ownership of it.
struct Buffer {
  /// Keeps the memory alive. Null when the caller answers for its lifetime.
  std::shared_ptr<const void> owner;
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  bool writable = false;
  /// Set on load when more than one name views this buffer.
  bool shared = false;
  /// Names the allocation that `data` lies in; null means `data` itself. Tensors that merely touch are
  /// saved as one compacted storage only when this is equal.
  const void* identity = nullptr;
};

/// Bytes that are produced on demand, such as those of a GPU tensor. `read` may be called from several
/// threads at once, always for whole elements.
class MSTORE_API ByteReader {
 public:
  virtual ~ByteReader() = default;
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;
};

/// What Python makes of a tensor on load, unless told otherwise. Part of a model's id.
struct TensorTraits {
  bool torch = false;
  bool parameter = false;
  bool requires_grad = false;

  bool operator==(const TensorTraits&) const = default;
};

/// Typed, strided access to a tensor, with one unchecked index for each dimension. It keeps the memory alive.
template <typename T>
class Elements {
 public:
  template <typename... Index>
  T& operator()(Index... index) const {
    std::int64_t position = 0;
    [[maybe_unused]] const std::int64_t* stride = strides_.data();
    ((position += static_cast<std::int64_t>(index) * *stride++), ...);
    return data_[position];
  }

 private:
  friend class TensorView;
  Elements(T* data, Dims strides, std::shared_ptr<const void> owner)
      : data_(data), strides_(std::move(strides)), owner_(std::move(owner)) {}

  T* data_;
  Dims strides_;
  std::shared_ptr<const void> owner_;
};

/// A dtype, a shape and element strides over a `Buffer`.
///
/// A view keeps its memory alive by itself: it outlives the `Model` that gave it, and `remove` and `gc`.
/// Copies are views of the same memory. Const calls are thread-safe; writes to elements are the caller's
/// to order, and must not overlap a save of the same memory.
class MSTORE_API TensorView {
 public:
  /// `offset` is in bytes, and no strides mean C order. Throws if the view leaves the buffer.
  TensorView(Buffer buffer, std::uint64_t offset, DType dtype, Dims shape, Dims strides = {});

  /// A read-only view of memory that `owner`, or else the caller, keeps alive. See `Buffer::identity`.
  static TensorView borrow(const void* data, DType dtype, Dims shape, Dims strides = {},
                           std::shared_ptr<const void> owner = nullptr, const void* identity = nullptr);
  /// A new writable tensor, on pages that are zeroed when first touched.
  static TensorView zeros(DType dtype, Dims shape);
  /// A writable tensor that owns `values`.
  template <typename T>
  static TensorView of(std::vector<T> values, Dims shape) {
    auto owner = std::make_shared<std::vector<T>>(std::move(values));
    auto* data = reinterpret_cast<std::byte*>(owner->data());
    return {Buffer{owner, data, owner->size() * sizeof(T), true}, 0, dtype_of<T>(), std::move(shape)};
  }
  /// A tensor with no address, whose bytes `reader` gives in C order. It can be saved or cloned.
  /// Deferred tensors with one reader are tied.
  static TensorView deferred(DType dtype, Dims shape, std::shared_ptr<const ByteReader> reader);

  DType dtype() const { return dtype_; }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  std::size_t rank() const { return shape_.size(); }
  std::uint64_t size() const;
  /// The size that the elements have when laid end to end.
  std::uint64_t nbytes() const;
  bool contiguous() const;

  const Buffer& buffer() const { return buffer_; }
  std::uint64_t offset() const { return offset_; }
  /// The first element; null for a deferred tensor.
  const std::byte* data() const { return buffer_.data + offset_; }
  /// Null unless the tensor is deferred.
  const std::shared_ptr<const ByteReader>& reader() const { return reader_; }

  const TensorTraits& traits() const { return traits_; }
  void set_traits(TensorTraits traits) { traits_ = traits; }

  /// Throws `ArgumentError` unless `T` is the dtype. A non-const `T` needs writable memory.
  template <typename T>
  Elements<T> elements() const {
    return {reinterpret_cast<T*>(typed_data(dtype_of<T>(), !std::is_const_v<T>, false)), strides_,
            buffer_.owner};
  }
  /// As `elements`, for a contiguous tensor only, and valid only while a view of the memory lives.
  template <typename T>
  std::span<T> span() const {
    return {reinterpret_cast<T*>(typed_data(dtype_of<T>(), !std::is_const_v<T>, true)), size()};
  }

  /// Copies whole elements in C order, starting `offset` bytes into that order.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  /// A contiguous, writable copy.
  TensorView clone() const;
  /// A float32 copy of a tensor of any real dtype.
  TensorView to_float() const;

 private:
  TensorView(DType dtype, Dims shape, Dims strides);
  std::byte* typed_data(DType expected, bool writing, bool flat) const;

  Buffer buffer_;
  std::uint64_t offset_ = 0;
  Dims shape_;
  Dims strides_;
  std::shared_ptr<const ByteReader> reader_;
  DType dtype_;
  TensorTraits traits_;
};

}  // namespace mstore
