#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "hub/listing.hpp"
#include "mstore/model.hpp"

namespace mstore::hub {

/// Gives the text of a shard index or a config.json, by its path in the repository.
using ReadText = std::function<std::string(const std::string& path)>;

struct Choice {
  std::set<std::string> files;
  /// Among them, the file or index that each folder's weights are read from.
  std::vector<std::string> models;
};

/// The files to download: those that an import of the whole repository would use, less the other copies of
/// the model that repositories hold. It goes by names and sizes, and warns of what it leaves out.
Choice choose_files(const Listing& listing, const Globs& select, const ImportOptions& options,
                    const std::string& origin, const ReadText& read_text);

}  // namespace mstore::hub
