#pragma once

#include <string>
#include <string_view>

#include "arena/manifest.hpp"

// A manifest as it travels between hosts. Its segments are parcels: chunks end to end, with no header.
namespace mstore::wire {

/// Its name among the parcels' names.
inline constexpr std::string_view manifest_part = "manifest";

/// A manifest's offsets must be aligned and past a header, so positions in a parcel are scaled to be.
constexpr std::uint64_t offset_for(std::uint64_t position) {
  return (position + 1) * mappable_alignment;
}
constexpr std::uint64_t position_of(std::uint64_t offset) {
  return offset / mappable_alignment - 1;
}

std::string encode(const Digest& id, const Description& description, const Placement& placement);

/// Throws `CorruptError` unless it passes its checksum and gives its id.
Manifest decode(std::string_view bytes);

}  // namespace mstore::wire
