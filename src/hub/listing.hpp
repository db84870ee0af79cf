#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "net/call.hpp"

namespace mstore::hub {

struct File {
  std::uint64_t size = 0;
  /// A large file's SHA-256, or a small one's Git hash. Anything else if the hub withholds it.
  std::string hash;

  bool has_hash() const;
  /// Reads all of `path`.
  bool is_at(const std::string& path, const net::Call& call) const;
};

/// A repository's files at one commit.
struct Listing {
  std::string commit;
  /// By their paths, which `is_safe_file_name` has passed.
  std::map<std::string, File> files;
};

/// Whether a file of this name stays inside its folder, and fits a file system.
bool is_safe_file_name(const std::string& path);

}  // namespace mstore::hub
