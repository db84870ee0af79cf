#pragma once

#include <map>
#include <string>
#include <vector>

#include "remote/object.hpp"

namespace mstore::remote {

/// The one object of a remote that changes. The fields are those of schema/remote.fbs.
struct Root {
  static constexpr const char* key = "root";
  static constexpr std::uint64_t most_bytes = 256 << 20;
  static constexpr std::size_t most_tokens = 256;

  struct Name {
    Reference history;
    std::uint64_t versions = 0;
    std::uint64_t counter = 0;
  };
  struct Retired {
    Reference index;
    Stamp since = 0;
  };

  static Root decode(const Object& object);
  Object encode() const;

  /// Those that have a version, sorted.
  std::vector<std::string> live_names() const;

  Digest identity;
  std::uint64_t counter = 0;
  std::vector<std::uint64_t> tokens;
  std::uint64_t collections = 0;
  Stamp floor = 0;
  std::vector<std::uint64_t> probed;
  std::map<std::string, Name> names;
  std::vector<Reference> indexes;
  std::vector<Retired> retired;
  std::uint32_t writer_version = 1;

  /// The back end's, for replacing it.
  std::string tag;
};

}  // namespace mstore::remote
