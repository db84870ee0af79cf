#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "transfer/delivery.hpp"

namespace mstore {

/// One user's cache of shipped models on one host: an ordinary store, with a name for each id. Any number of
/// threads and processes may use it, and it may be damaged or wiped at any time.
class HostCache {
 public:
  /// An empty `directory` means `$MSTORE_BROADCAST_CACHE`, or else a folder among the temporary files.
  HostCache(const std::string& directory, std::uint64_t most_bytes);

  std::string path() const { return store_.path(); }
  /// The model on a private mapping. It is fetched first if it is missing or damaged, and then the models
  /// that have gone unused the longest make room.
  Model open(const std::string& id, const Supply& supply) const;
  /// Where a `Cache` of this remote belongs: inside this one, which is made private first.
  std::string folder_for(const std::string& location) const;

 private:
  void make_private() const;
  std::optional<Model> find(const std::string& id) const;

  Store store_;
  std::uint64_t most_bytes_;
};

}  // namespace mstore
