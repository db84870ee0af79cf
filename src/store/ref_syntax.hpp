#pragma once

#include <cstdint>
#include <string>

#include "base/sha256.hpp"

namespace mstore {

struct ParsedRef {
  enum class Kind : std::uint8_t { newest, number, tag, id_prefix, seal };

  std::string name;
  Kind kind = Kind::newest;
  std::uint64_t number = 0;
  /// What follows the ':'.
  std::string text;
  /// What follows the '@'. With a number, as in `NAME:vN@ID`, it is the id that the version must have.
  std::string id_prefix;
  Sha256 seal;
};

/// These throw `ArgumentError`.
ParsedRef parse_ref(const std::string& ref);
void check_name(const std::string& name);
void check_tag(const std::string& tag);

bool is_name(const std::string& text);
bool is_tag(const std::string& text);
/// "sha256:HEX".
std::string seal_text(const Sha256& seal);

}  // namespace mstore
