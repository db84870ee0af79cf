#pragma once

#include <cstddef>
#include <cstdint>

namespace mstore::coding {

/// The first coded byte. schema/codings.md specifies the rest.
enum class Coding : std::uint8_t { plain = 1, planes, sparse_on_zeros, sparse, grouped };

/// Places within a chunk take 32 bits.
inline constexpr std::size_t longest_chunk = 1 << 30;

}  // namespace mstore::coding
