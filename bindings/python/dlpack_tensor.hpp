#pragma once

#include <cstddef>
#include <cstdint>

namespace mstore::host {

/// The binary layout of DLPack's `DLTensor`.
struct DlpackTensor {
  static constexpr std::int32_t main_memory = 1;

  const std::byte* data = nullptr;
  std::int32_t device_type = main_memory;
  std::int32_t device_number = 0;
  std::int32_t rank = 0;
  std::uint32_t element_type = 0;
  const std::int64_t* shape = nullptr;
  const std::int64_t* strides = nullptr;
  std::uint64_t byte_offset = 0;
};

}  // namespace mstore::host
