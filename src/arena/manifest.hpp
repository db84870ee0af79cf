#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "arena/container.hpp"
#include "model/description.hpp"

namespace mstore {

/// Every chunk starts at a multiple of this.
inline constexpr std::uint64_t chunk_alignment = 64;
/// The chunks of a longer storage start at a multiple of the largest page size, so that each can be mapped.
inline constexpr std::uint64_t mappable_alignment = 64 << 10;
inline constexpr std::uint16_t zero_segment = 0xffff;

constexpr std::uint64_t alignment_for(std::uint64_t storage_size) {
  return storage_size > chunk_size ? mappable_alignment : chunk_alignment;
}

/// The digest of a full chunk of zeros.
Digest zero_digest();

/// Where a chunk lies, whichever manifest names it.
struct Location {
  Digest segment;
  std::uint64_t offset = 0;

  auto operator<=>(const Location&) const = default;
};

/// Where each chunk of a model lies, as it is being worked out.
struct Placement {
  std::vector<Digest> segments;
  std::vector<Digest> chunk_digests;
  std::vector<std::uint16_t> chunk_segments;
  std::vector<std::uint64_t> chunk_offsets;

  void add(const Digest& digest, const Location& location);
  void add_zero();
};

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

/// A manifest that has been read and has passed its checksum.
class Manifest {
 public:
  Manifest(const os::File& file, const Header& header, bool may_map);

  /// See `Description::title`.
  void set_title(std::string title) { description_.title = std::move(title); }

  const Digest& id() const { return id_; }
  const Description& description() const { return description_; }
  std::span<const Digest> segments() const { return segments_; }
  std::span<const Digest> digests() const { return digests_; }

  /// Checked against everything but the size of its segment.
  ChunkRecord chunk(const fb::Storage& storage, std::uint64_t index) const;
  /// Not for a zero chunk.
  Location location(const ChunkRecord& chunk) const {
    return {segments_.empty() ? Digest{} : segments_[chunk.segment], chunk.offset};
  }

  /// Calls `visit(storage, chunk)` for every chunk, in order.
  template <typename Visit>
  void for_each_chunk(Visit&& visit) const {
    std::uint64_t expected = 0;
    for (std::uint32_t i = 0; i < description_.storages.size(); ++i) {
      const fb::Storage& storage = description_.storage(i);
      if (storage.first_chunk() != expected) description_.damaged("its storages are out of order");
      expected += chunk_count(storage.size());
      for (std::uint64_t index = 0; index < chunk_count(storage.size()); ++index)
        visit(i, chunk(storage, index));
    }
  }

 private:
  Table table_;
  Digest id_;
  Description description_;
  std::span<const Digest> segments_;
  std::span<const Digest> digests_;
  std::span<const std::uint16_t> chunk_segments_;
  std::span<const std::uint64_t> chunk_offsets_;
  std::size_t segment_count_;
};

flatbuffers::FlatBufferBuilder encode_manifest(const Digest& id, const Description& description,
                                               const Placement& placement);

}  // namespace mstore

template <>
struct std::hash<mstore::Location> {
  std::size_t operator()(const mstore::Location& at) const noexcept { return at.segment.low + at.offset; }
};
