#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

#include "mstore/tensor.hpp"

namespace mstore {

struct Catalog;

/// The bytes of one storage: at an address, or from a reader.
struct StorageData {
  std::uint64_t size = 0;
  const std::byte* address = nullptr;
  std::shared_ptr<const ByteReader> reader;
  /// Where it comes from, if that has its digests, so that a writer need not read it. `reader` keeps it
  /// alive.
  const Catalog* catalog = nullptr;
  std::uint64_t first_chunk = 0;
  /// For a `ChunkWriter`, if these bytes are only one chunk of a storage: that one's size, and which chunk.
  std::uint64_t whole_size = 0;
  std::uint64_t index_in_whole = 0;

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
