#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

#include "mstore/tensor.hpp"

namespace mstore {

/// The bytes of one storage: at an address, or from a reader.
struct StorageData {
  std::uint64_t size = 0;
  const std::byte* address = nullptr;
  std::shared_ptr<const ByteReader> reader;

  void read(std::uint64_t offset, std::span<std::byte> out) const {
    if (out.empty()) return;
    if (reader) return reader->read(offset, out);
    std::memcpy(out.data(), address + offset, out.size());
  }

  /// The bytes in place if they have an address, else read into `scratch`.
  std::span<const std::byte> view(std::uint64_t offset, std::span<std::byte> scratch) const {
    if (!reader) return {address + offset, scratch.size()};
    read(offset, scratch);
    return scratch;
  }
};

}  // namespace mstore
