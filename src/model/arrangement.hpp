#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/storage_data.hpp"

namespace mstore {

/// Marks a deferred tensor as a view of a storage that is already cut as it should be. `derive` uses it
/// to pass unchanged storages through unread.
struct CarriedView final : ByteReader {
  /// Tensors with one `storage` object go into one storage.
  std::shared_ptr<const StorageData> storage;
  std::uint64_t offset = 0;
  Dims strides;

  void read(std::uint64_t, std::span<std::byte>) const override;
};

/// How some tensors are stored. Tensors and storages are numbered by first use.
struct Arrangement {
  struct Tensor {
    const TensorView* view = nullptr;
    std::uint32_t storage = 0;
    std::uint64_t offset = 0;
    /// Null for C order.
    const Dims* strides = nullptr;
  };

  /// For each of the leaves given.
  std::vector<std::uint32_t> tensor_of_leaf;
  std::vector<Tensor> tensors;
  /// These point into the leaves' memory, and do not keep it alive.
  std::vector<StorageData> storages;
  std::vector<std::unique_ptr<Dims>> new_strides;
};

/// Finds ties and compacted groups, and decides what each storage holds. Reads no tensor's bytes.
Arrangement arrange(std::span<const TensorView* const> leaves);

}  // namespace mstore
