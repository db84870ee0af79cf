#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "os/file_system.hpp"

// Notes and settings that are read and written whole.
namespace mstore::os {

/// Its first MiB. Empty if it is not there.
std::optional<std::string> read_small_file(const std::string& path);

/// Atomic and durable.
void replace_small_file(FileSystem& file_system, const std::string& path, std::string_view text);

}  // namespace mstore::os
