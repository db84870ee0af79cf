#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "os/file.hpp"

// Reading and writing past the page cache, with O_DIRECT.
namespace mstore::os {

/// Of the address, offset and length of a direct call. A disk that wants more refuses the call.
inline constexpr std::uint64_t direct_alignment = 4096;

/// A second descriptor, for direct calls. Empty if that is refused, for any reason.
std::optional<File> reopen_direct(const File& file, bool writing);

/// Reads into `room`, and leaves nothing in the cache, also where a direct read is refused.
std::span<const std::byte> read_uncached(const File& file, std::uint64_t offset, std::size_t length,
                                         std::vector<std::byte>& room);

/// Where direct writes are refused: waits until the disk has a range, and drops it from the cache.
void write_out_and_drop(const File& file, std::uint64_t offset, std::uint64_t length);

/// Whether the cache holds all of these mapped bytes.
bool is_cached(std::span<const std::byte> mapped);

}  // namespace mstore::os
