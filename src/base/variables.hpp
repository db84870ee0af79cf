#pragma once

#include <optional>
#include <string>

namespace mstore {

/// Empty if it is unset.
std::string environment_variable(const char* name);

/// Empty if it is unset or empty. Throws `ArgumentError` unless it is from 1 to `most`.
std::optional<unsigned> count_variable(const char* name, unsigned most);

/// Where a user's files of one kind go.
struct DefaultFolder {
  /// `variable` if it is set; otherwise mstore's in `xdg_variable`, or in `under_home`.
  std::string path() const;

  const char* what;
  const char* variable;
  const char* xdg_variable;
  const char* under_home;
};

}  // namespace mstore
