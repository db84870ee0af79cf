#pragma once

#include <cstdint>
#include <string>

#include "api/plain.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "terminal.hpp"

// What the output of several commands has in common.
namespace mstore::cli {

/// Prints `report` as JSON if that was asked for.
template <typename Report>
bool as_json(const Arguments& arguments, const Report& report) {
  if (arguments.json) print_json(plain(report));
  return arguments.json;
}

inline std::string short_id(const Version& version) {
  return version.id.substr(0, 12);
}

/// "gpt:v2  20edfe3f0e97  3.00 KiB added", where `fate` is "added".
inline void print_version(const Version& version, std::uint64_t bytes, const std::string& fate) {
  print(cat(styled(version.ref(), Style::bold), "  ", short_id(version), "  ", size_text(bytes), " ", fate));
}

}  // namespace mstore::cli
