#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "os/file.hpp"

namespace mstore::os {

enum class Access : std::uint8_t { read_only, copy_on_write };

/// A range of addresses, unmapped as a whole when the last owner lets go.
class Mapping {
 public:
  /// Zeroed pages that cost nothing until they are written.
  static std::shared_ptr<Mapping> anonymous(std::uint64_t size, bool huge_pages);
  /// The first `size` bytes of a file.
  static std::shared_ptr<Mapping> of(const File& file, std::uint64_t size, Access access);
  /// Zeroed pages for `overlay` to replace. The start is congruent to `phase` modulo 2 MiB: a file gets
  /// huge pages only where address and offset agree.
  static std::shared_ptr<Mapping> reserve(std::uint64_t size, std::uint64_t phase, Access access);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// Maps part of a file at `position`. Both that and `offset` must be multiples of the page size.
  void overlay(std::uint64_t position, const File& file, std::uint64_t offset, std::uint64_t length);

  std::byte* data() const { return data_; }
  std::uint64_t size() const { return size_; }
  std::span<const std::byte> bytes() const { return {data_, size_}; }

 private:
  Mapping(std::byte* data, std::uint64_t size, Access access);

  std::byte* data_;
  std::uint64_t size_;
  Access access_;
  std::int64_t areas_ = 1;
  std::uint64_t overlaid_end_ = 0;
};

/// Whether `areas` more mappings leave this process well under `vm.max_map_count`.
bool mapping_budget_allows(std::uint64_t areas);

/// For tests. Returns the previous budget.
std::int64_t set_mapping_budget(std::int64_t areas);

/// Faults mapped bytes in. False if that failed, where touching them could have raised SIGBUS.
bool populate(std::span<const std::byte> bytes);

}  // namespace mstore::os
