#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "mstore/tensor.hpp"
#include "mstore/version.hpp"

// Plain values that calls return.
namespace mstore {

struct TensorInfo {
  std::string name;
  DType dtype = DType::uint8;
  Dims shape;
  /// In elements.
  Dims strides;
  std::uint64_t nbytes = 0;
  /// Storages are numbered by first use.
  std::uint32_t storage = 0;
  /// In bytes, from the start of the storage.
  std::uint64_t offset = 0;
  /// The first name of this tensor, if this is a later one.
  std::optional<std::string> tied_to;
  /// Other tensors lie in the same storage.
  bool compacted = false;
  TensorTraits traits;
};

/// Where a tensor's bytes lie, in C order.
struct FileRange {
  std::string path;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

struct TensorStats {
  /// Of the finite values; of magnitudes for complex ones. NaN when there are none.
  double min = 0;
  double max = 0;
  double mean = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  /// Counts in equal steps from `min` to `max`.
  std::vector<std::uint64_t> histogram;
};

/// What a model's bytes cost, and why that is less than their logical size.
struct Sizes {
  /// Every name's tensor, and the attached files.
  std::uint64_t logical_bytes = 0;
  /// Distinct chunks. For a foreign file, its storages.
  std::uint64_t stored_bytes = 0;
  std::uint64_t saved_by_ties = 0;
  /// By overlapping and broadcast views.
  std::uint64_t saved_by_views = 0;
  std::uint64_t saved_by_equal_chunks = 0;
  std::uint64_t saved_by_zeros = 0;
};

struct Damage {
  /// The tensor or attached file; empty when the fault is in the store's own records.
  std::string tensor;
  /// Every version that it touches, as `NAME:vN`.
  std::vector<std::string> versions;
  std::string cause;
};

struct VerifyReport {
  std::vector<Damage> damaged;
  std::uint64_t checked_bytes = 0;

  bool ok() const { return damaged.empty(); }
};

struct NameChanges {
  std::vector<std::string> added;
  std::vector<std::string> removed;
  std::vector<std::string> changed;

  bool empty() const { return added.empty() && removed.empty() && changed.empty(); }
};

struct ChangeSize {
  std::string name;
  std::uint64_t changed_elements = 0;
  std::uint64_t elements = 0;
  double max_abs = 0;
  /// The L2 norm of the difference over that of the first tensor.
  double relative = 0;
};

struct DiffReport {
  NameChanges tensors;
  /// Leaves of the tree that are not tensors, by flat name.
  NameChanges values;
  NameChanges metadata;
  NameChanges files;
  /// The graphs differ, or only one model has one.
  bool graph_changed = false;
  /// On request: one for each changed tensor that kept its shape.
  std::vector<ChangeSize> sizes;
  /// The ids are equal. Models can also differ in order, ties or layout alone.
  bool identical = false;

  /// Nothing above was added, removed or changed.
  bool same() const {
    return tensors.empty() && values.empty() && metadata.empty() && files.empty() && !graph_changed;
  }
};

struct NameUsage {
  std::string name;
  std::uint64_t versions = 0;
  std::uint64_t logical_bytes = 0;
  /// Chunks that no other name uses.
  std::uint64_t exclusive_bytes = 0;
  /// The chunk bytes that removing the name would add to what the next gc frees.
  std::uint64_t freeable_bytes = 0;
};

struct UsageReport {
  /// What every version would take as a file of its own, with nothing shared.
  std::uint64_t logical_bytes = 0;
  /// Chunks in the arena, dead ones included.
  std::uint64_t stored_bytes = 0;
  /// Chunks that no version uses.
  std::uint64_t dead_bytes = 0;
  /// Every file of the store.
  std::uint64_t disk_bytes = 0;
  std::vector<NameUsage> names;
  /// The part of `disk_bytes` that checkouts take.
  std::uint64_t checkout_bytes = 0;
};

/// `stored_bytes` and `dead_bytes` count chunks as they are coded, and `disk_bytes` every object.
struct RemoteUsageReport : UsageReport {
  /// The distinct chunks of every version, as a store would hold them.
  std::uint64_t raw_bytes = 0;
  /// What those take in the remote, with the bases that they need.
  std::uint64_t coded_bytes = 0;
};

struct GcReport {
  /// An estimate in a dry run.
  std::uint64_t freed_bytes = 0;
  /// Left in segments that are mostly alive, damaged, or could not be repacked on a full disk.
  std::uint64_t dead_bytes = 0;
  std::uint64_t removed_segments = 0;
  std::uint64_t repacked_segments = 0;
  /// Damaged chunks that were replaced by a sound copy.
  std::uint64_t healed_chunks = 0;
};

/// What one call that moves versions did.
struct TransferReport {
  /// One for each ref, as the destination numbers it; with `all`, each name's versions, oldest first.
  std::vector<Version> versions;
  /// The bytes of tensors and files that this call sent, as they were coded; and the part of those that
  /// went with each version.
  std::uint64_t moved_bytes = 0;
  std::vector<std::uint64_t> moved_bytes_each;
  /// What the versions would take as files of their own.
  std::uint64_t logical_bytes = 0;
  /// The tags that this call set or moved in the destination, as `NAME:TAG`.
  std::vector<std::string> moved_tags;
  /// Made of a remote, retries included.
  std::uint64_t requests = 0;
  /// What `moved_bytes` would have been with no coding.
  std::uint64_t raw_bytes = 0;
  /// For each version of a push, the ref of the model that it was coded against, or an empty string.
  std::vector<std::string> bases;
};

/// What quantising cost one tensor.
struct QuantizedMatrix {
  std::string name;
  Dims shape;
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;
  double max_error = 0;
  /// The L2 norm of the error over that of the tensor.
  double relative_error = 0;
};

struct QuantizeReport {
  /// A tie is listed once, under its first name.
  std::vector<QuantizedMatrix> quantized;
  /// Of all the model's tensors, counting a tie once.
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;
  double max_error = 0;
  /// Every path written.
  std::vector<std::filesystem::path> paths;
};

}  // namespace mstore
