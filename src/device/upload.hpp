#pragma once

#include <span>
#include <vector>

#include "device/bus.hpp"
#include "model/storage_data.hpp"
#include "os/context.hpp"

namespace mstore::device {

/// How some tensors will lie on a device: as a save would store them. So ties and views survive, and no byte
/// outside the tensors moves, whatever else their storages hold. Reads nothing.
class Layout {
 public:
  struct Tensor {
    std::uint32_t array;
    /// In bytes.
    std::uint64_t offset;
    /// None is negative.
    Dims strides;
  };

  /// The tensors must outlive it.
  explicit Layout(std::span<const TensorView* const> leaves);

  /// For each leaf. Tied leaves have one tensor.
  std::vector<std::uint32_t> tensor_of_leaf;
  std::vector<Tensor> tensors;
  std::vector<StorageData> arrays;
};

/// A tensor's elements in C order. It must outlive the result.
StorageData elements_of(const TensorView& tensor);

/// Copies each source into the bus's array of the same number, and returns when all has arrived. Threads fill
/// buffers while this one, which alone calls the bus, sends those that are full.
void upload(std::span<const StorageData> sources, Bus& bus, const Context& context,
            const RingShape& shape = {});

}  // namespace mstore::device
