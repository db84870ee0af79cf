#pragma once

#include <stdexcept>
#include <string>

#include "base/text.hpp"
#include "mstore/error.hpp"

// Parsers work on bytes and give only a cause; `naming_file` adds which file they were given.
namespace mstore {

/// The bytes break the rules of their format.
struct Malformed : std::runtime_error {
  template <typename... Parts>
  explicit Malformed(const Parts&... parts) : std::runtime_error(cat(parts...)) {}
};

/// The bytes are valid, but past a limit or of a kind that mstore does not hold.
struct Unholdable : std::runtime_error {
  template <typename... Parts>
  explicit Unholdable(const Parts&... parts) : std::runtime_error(cat(parts...)) {}
};

template <typename Parse>
auto naming_file(const std::string& path, const Parse& parse) {
  try {
    return parse();
  } catch (const Malformed& cause) {
    throw FormatError(cat("cannot read ", quote(path), ": ", cause.what(),
                          "; it is cut short or damaged, so copy or download it again"));
  } catch (const Unholdable& cause) {
    throw UnsupportedError(cat("cannot read ", quote(path), ": ", cause.what()));
  }
}

}  // namespace mstore
