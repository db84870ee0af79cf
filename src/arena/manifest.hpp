#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "arena/container.hpp"
#include "arena/placement.hpp"

namespace mstore {

inline constexpr std::uint16_t zero_segment = 0xffff;

/// One chunk of one storage.
struct ChunkRecord {
  Digest digest;
  std::uint16_t segment = 0;
  std::uint64_t offset = 0;
  std::uint32_t length = 0;
  /// It belongs to a storage of several chunks.
  bool mappable = false;

  bool zero() const { return segment == zero_segment; }
};

/// A catalog and a placement, which have been read and have passed their checksum.
class Manifest {
 public:
  Manifest(const os::File& file, const Header& header, bool may_map);

  /// See `Description::title`.
  void set_title(std::string title) { catalog_.description.title = std::move(title); }

  const Catalog& catalog() const { return catalog_; }
  const Digest& id() const { return catalog_.id; }
  const Description& description() const { return catalog_.description; }
  std::span<const Digest> digests() const { return catalog_.digests; }
  std::span<const Digest> segments() const { return segments_; }

  /// Checked against everything but the size of its segment.
  ChunkRecord chunk(std::uint64_t number, const ChunkShape& shape) const;
  ChunkRecord chunk(const fb::Storage& storage, std::uint64_t index) const {
    return chunk(storage.first_chunk() + index, {storage.size(), index});
  }
  Location location(const ChunkRecord& chunk) const {
    if (chunk.zero()) return {};
    return {segments_.empty() ? Digest{} : segments_[chunk.segment], chunk.offset};
  }
  Placement placement() const;

  /// Calls `visit(storage, chunk)` for every chunk, in order.
  template <typename Visit>
  void for_each_chunk(Visit&& visit) const {
    std::uint64_t expected = 0;
    for (std::uint32_t i = 0; i < description().storages.size(); ++i) {
      const fb::Storage& storage = description().storage(i);
      if (storage.first_chunk() != expected) description().damaged("its storages are out of order");
      expected += chunk_count(storage.size());
      for (std::uint64_t index = 0; index < chunk_count(storage.size()); ++index)
        visit(i, chunk(storage, index));
    }
  }

 private:
  Table table_;
  Catalog catalog_;
  std::span<const Digest> segments_;
  std::span<const std::uint16_t> chunk_segments_;
  std::span<const std::uint64_t> chunk_offsets_;
  std::size_t segment_count_;
};

/// The one segment of a `.mstore` file has the id 0, and is not listed.
flatbuffers::FlatBufferBuilder encode_manifest(const Catalog& catalog, const Placement& placement);

}  // namespace mstore
