#include "base/xxh3.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace mstore {

void MSTORE_XXH3_KERNEL(const void* data, std::size_t size, std::uint64_t* low, std::uint64_t* high) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  *low = hash.low64;
  *high = hash.high64;
}

}  // namespace mstore
