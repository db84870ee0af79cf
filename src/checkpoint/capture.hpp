#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/description_builder.hpp"

namespace mstore {

/// Memory that serves one capture after another, since faulting pages in costs several times the copy.
class CaptureBuffer {
 public:
  /// So that a disk can take large storages from it directly.
  static constexpr std::uint64_t alignment = 4096;

  /// It moves only if it must grow.
  std::byte* at_least(std::uint64_t size);
  /// As `device::Download::land`. So the memory is pinned when the first GPU's tensor comes, and stays so.
  std::vector<bool> take_from_devices(std::span<const StorageData> storages,
                                      std::span<const std::uint64_t> offsets);
  void release();

 private:
  std::shared_ptr<std::byte> memory_;
  std::uint64_t size_ = 0;
  /// After `memory_`, so that it goes first.
  std::shared_ptr<void> pin_;
};

/// A model as it was at one moment. Storages are copied after the tensors have been grouped by their own
/// addresses, so ties, views and the id are those of a save in place.
class Capture {
 public:
  /// Checks and encodes. Until `copy_into` returns, it points into both.
  Capture(const Value& tree, const Attachments& attachments);

  /// From then on it holds nothing of the caller's, so any thread may drop it. It reports no progress, so
  /// that no signal handler runs, and changes the tree, halfway through.
  void copy_into(CaptureBuffer& buffer);

  /// Call it once. It does what the caller need not wait for.
  Description describe();
  std::span<const StorageData> storages() const { return storages_; }

 private:
  DescriptionBuilder builder_;
  std::vector<StorageData> storages_;
};

}  // namespace mstore
