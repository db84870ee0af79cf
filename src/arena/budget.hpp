#pragma once

#include <cstddef>
#include <cstdint>

// A reader holds a descriptor for each of a version's segments and a mapping for each of its runs.
// Writers and gc keep both far under the system's limits, by storing a chunk again when they must.
namespace mstore::budget {

/// Breaks within storages, in one version.
inline constexpr std::size_t runs = 4096;

/// A version takes a chunk of this length from a further segment only while it uses fewer than this many.
/// Small chunks give way first: they are the cheapest to store again.
constexpr std::size_t segments(std::uint64_t chunk_length, std::uint64_t model_bytes) {
  const std::size_t base = chunk_length < 256 ? 16 : chunk_length < (64 << 10) ? 48 : 96;
  return base + (model_bytes >> 29);
}

}  // namespace mstore::budget
