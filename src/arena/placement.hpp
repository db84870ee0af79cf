#pragma once

#include <cstdint>
#include <vector>

#include "model/catalog.hpp"

namespace mstore {

/// Every chunk starts at a multiple of this.
inline constexpr std::uint64_t chunk_alignment = 64;
/// The chunks of a longer storage start at a multiple of the largest page size, so that each can be mapped.
inline constexpr std::uint64_t mappable_alignment = 64 << 10;
/// From this size, starting on a huge page costs a storage under 1% in padding. A later version that replaces
/// one of its chunks then splits no neighbour's huge page.
inline constexpr std::uint64_t huge_storage = 256 << 20;

/// What the format demands.
constexpr std::uint64_t alignment_for(std::uint64_t storage_size) {
  return storage_size > chunk_size ? mappable_alignment : chunk_alignment;
}

/// A full chunk is always mappable, since a longer storage may come to want it.
inline std::uint64_t alignment_for_new(const ChunkShape& shape, bool on_huge_pages) {
  if (shape.length() < chunk_size) return alignment_for(shape.storage_size);
  return on_huge_pages ? chunk_size : mappable_alignment;
}

/// Whether a segment that holds `filled` bytes takes no more. A short remainder stays in it.
constexpr bool segment_is_full(std::uint64_t filled, std::uint64_t to_come, std::uint64_t segment_size) {
  return filled >= segment_size && filled + to_come > segment_size / 16 * 17;
}

/// Where a chunk lies, whichever manifest names it. As it is made, it stands for a chunk of zeros.
struct Location {
  Digest segment;
  std::uint64_t offset = 0;

  bool zero() const { return offset == 0; }
  bool suits(const ChunkShape& shape) const { return offset % alignment_for(shape.storage_size) == 0; }
  /// Where the chunk after this full one lies, if the two are one run.
  Location next() const { return zero() ? *this : Location{segment, offset + chunk_size}; }

  auto operator<=>(const Location&) const = default;
};

/// Where each chunk of a model lies.
using Placement = std::vector<Location>;

/// The chunks of some storages, and where they were put. It is plain data, so it can go to another process.
struct PlacedChunks {
  std::vector<ChunkShape> shapes;
  std::vector<Digest> digests;
  Placement places;
};

}  // namespace mstore

template <>
struct std::hash<mstore::Location> {
  std::size_t operator()(const mstore::Location& at) const noexcept { return at.segment.low + at.offset; }
};
