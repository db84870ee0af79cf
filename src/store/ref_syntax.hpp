#pragma once

#include <cstdint>
#include <string>

namespace mstore {

struct ParsedRef {
  enum class Kind : std::uint8_t { newest, number, tag, id_prefix };

  std::string name;
  Kind kind = Kind::newest;
  std::uint64_t number = 0;
  /// The tag, or the start of the id.
  std::string text;
};

/// These throw `ArgumentError`.
ParsedRef parse_ref(const std::string& ref);
void check_name(const std::string& name);
void check_tag(const std::string& tag);

}  // namespace mstore
