#pragma once

#include <cstdint>
#include <string>

#include "os/file_system.hpp"

// A folder with everything in it. No link is followed, and a path that is missing counts as empty.
namespace mstore::os {

/// The bytes of its regular files, as far as this user may look.
std::uint64_t tree_size(const std::string& path);

/// Does nothing on a file system that has no modes.
void make_read_only(const std::string& path);

/// Also one that `make_read_only` has been at.
void remove_tree(FileSystem& file_system, const std::string& path);

}  // namespace mstore::os
