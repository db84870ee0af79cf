#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "tensor/backing.hpp"

// Tensors whose bytes have no address here: those on a GPU, or in a file that is not mapped. To most of the
// library they are deferred tensors. `arrange` also sees how they lie, and so treats them as if in memory.
namespace mstore {

class FarStorage : public Backing {
 public:
  explicit FarStorage(std::uint64_t size);

  /// Thread-safe.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) const = 0;
  /// Says that these bytes will be read once, after those that were named before.
  virtual void expect(std::uint64_t /*offset*/, std::uint64_t /*length*/) const {}

  void fetch(const std::byte* address, std::span<std::byte> out) const final {
    read(offset_of(address), out);
  }
  std::uint64_t size() const { return size_; }
  /// Stands for the first byte. No memory lies there, and no other storage touches this one.
  std::byte* base() const { return base_; }
  std::uint64_t offset_of(const std::byte* address) const {
    return static_cast<std::uint64_t>(address - base_);
  }

 private:
  std::uint64_t size_;
  std::byte* base_;
};

/// A storage's bytes from an offset on.
struct FarRange final : ByteReader {
  FarRange(std::shared_ptr<const FarStorage> whole, std::uint64_t start)
      : storage(std::move(whole)), offset(start) {}
  void read(std::uint64_t from, std::span<std::byte> out) const override {
    storage->read(offset + from, out);
  }

  std::shared_ptr<const FarStorage> storage;
  std::uint64_t offset;
};

struct FarView final : ByteReader {
  void read(std::uint64_t offset, std::span<std::byte> out) const override;

  std::shared_ptr<const FarStorage> storage;
  /// Over the addresses of `storage`. Empty if the values are computed, as those of a conjugate are.
  std::optional<TensorView> placed;
  /// The elements in C order, where their owner gathers them faster than they can be read one run at a time.
  std::shared_ptr<const FarStorage> elements;
};

/// `offset` is in bytes. Throws if the view leaves the storage.
TensorView far_view(std::shared_ptr<const FarStorage> storage, std::uint64_t offset, DType dtype, Dims shape,
                    Dims strides, std::shared_ptr<const FarStorage> elements = nullptr);
TensorView far_values(DType dtype, Dims shape, std::shared_ptr<const FarStorage> elements);

/// Null for any other tensor.
const FarView* far_view_of(const TensorView& tensor);
/// `FarStorage::expect`, for some of a tensor's bytes in C order. It does nothing for any other tensor.
void expect_read(const TensorView& tensor, std::uint64_t offset, std::uint64_t length);

}  // namespace mstore
