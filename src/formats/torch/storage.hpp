#pragma once

#include <functional>
#include <optional>

#include "formats/torch/pickle.hpp"
#include "tensor/numbers.hpp"

namespace mstore::torch {

/// The element type of a storage class, such as "torch.FloatStorage".
std::optional<DType> storage_dtype(std::string_view global);
/// The dtype that a global such as "torch.float16" names.
std::optional<DType> named_dtype(std::string_view global);

/// Whether the node refers to a storage, rather than to anything else outside the pickle.
bool is_storage(const PickleNode& node);

/// What a pickle says of a storage whose bytes lie outside it.
struct StorageId {
  explicit StorageId(const PickleNode& persistent);

  std::string_view key;
  DType dtype;
  /// "quint4x2" or "quint2x4" if each byte holds several values.
  std::string_view packed_dtype;
  std::uint64_t nbytes;
  /// Before PyTorch 0.4, a storage could be a part of another. In bytes.
  std::uint64_t view_offset = 0;
  std::uint64_t view_size;
};

struct Storages {
  /// Gives the same memory for the same key.
  std::function<Buffer(std::string_view key)> find;
  bool big_endian = false;

  Buffer buffer(const StorageId& id) const;
  /// `offset` and `strides` count elements of `dtype`.
  TensorView view(const StorageId& id, DType dtype, std::int64_t offset, Dims shape, Dims strides,
                  Conversion conversion) const;
};

}  // namespace mstore::torch
