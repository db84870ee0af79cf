#include "base/variables.hpp"

#include <cstdlib>

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {

std::string environment_variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<unsigned> count_variable(const char* name, unsigned most) {
  const std::string text = environment_variable(name);
  if (text.empty()) return std::nullopt;
  const std::uint64_t count = parse_count(text).value_or(0);
  if (count == 0 || count > most) {
    throw ArgumentError(
        cat(name, " is ", quote(text), "; set it to a whole number from 1 to ", most, ", or unset it"));
  }
  return static_cast<unsigned>(count);
}

std::string DefaultFolder::path() const {
  if (std::string chosen = environment_variable(variable); !chosen.empty()) return chosen;
  if (const std::string base = environment_variable(xdg_variable); base.starts_with('/'))
    return base + "/mstore";
  const std::string home = environment_variable("HOME");
  if (home.empty())
    throw ArgumentError(cat("there is no default ", what, ", since HOME is not set; set ", variable));
  return cat(home, "/", under_home, "/mstore");
}

}  // namespace mstore
