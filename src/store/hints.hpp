#pragma once

#include <optional>
#include <span>
#include <string>

#include "store/directory.hpp"

// Small files in a store's disposable folders. They only save work, so no failure to read or write one is an
// error, and none is synced.
namespace mstore {

/// Empty if it is missing or damaged.
std::optional<std::string> read_hint(const std::string& path);
/// Does nothing unless the store exists.
void write_hint(const StoreDirectory& store, const std::string& path, std::span<const std::byte> bytes);
std::vector<std::string> list_hints(const std::string& folder);

}  // namespace mstore
