#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace mstore::os {

// Old headers lack these. An old kernel answers them with EINVAL.
inline constexpr int advice_page_out = 21;       // MADV_PAGEOUT, from Linux 5.4
inline constexpr int advice_populate_read = 22;  // MADV_POPULATE_READ, from Linux 5.14

inline std::uint64_t page_size() {
  return static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
}

/// `madvise` for every page that `bytes` touch. On failure, `errno` says why.
inline bool advise(std::span<const std::byte> bytes, int advice) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(bytes.data()) % page_size();
  return ::madvise(const_cast<std::byte*>(bytes.data()) - lead, bytes.size() + lead, advice) == 0;
}

}  // namespace mstore::os
