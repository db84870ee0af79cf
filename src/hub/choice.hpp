#pragma once

#include <functional>
#include <set>
#include <string>

#include "hub/listing.hpp"
#include "mstore/model.hpp"

namespace mstore::hub {

/// Gives the text of a shard index, by its path in the repository.
using ReadIndex = std::function<std::string(const std::string& path)>;

/// The files to download: those that an import of the whole repository would use, less the other copies of
/// the model that repositories hold. It goes by names and sizes, and warns of what it leaves out.
std::set<std::string> choose_files(const Listing& listing, const Globs& select, const std::string& origin,
                                   const ReadIndex& read_index);

}  // namespace mstore::hub
