#include "os/occupied.hpp"

#include <sys/stat.h>

#include <algorithm>

namespace mstore::os {

std::uint64_t occupied_bytes(const std::string& path) {
  constexpr std::uint64_t block_size = 512;
  struct stat found{};
  if (::stat(path.c_str(), &found) != 0 || !S_ISREG(found.st_mode)) return 0;
  return std::min(static_cast<std::uint64_t>(found.st_size),
                  static_cast<std::uint64_t>(found.st_blocks) * block_size);
}

}  // namespace mstore::os
