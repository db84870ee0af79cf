#pragma once

#include <span>

#include "os/mapping.hpp"

namespace mstore::os {

/// Reclaims mapped pages without losing what was written to them.
void page_out(std::span<const std::span<const std::byte>> ranges);

/// How `page_out` learns whether a mapping can have been written to, and whose files it shows.
void note_mapped_file(const Mapping& mapping, Access access, const File& file);
void forget_mapped_files(const Mapping& mapping);

}  // namespace mstore::os
