#pragma once

#include <optional>
#include <string>

namespace mstore {

/// Empty if it is unset.
std::string environment_variable(const char* name);

/// Empty if it is unset or empty. Throws `ArgumentError` unless it is from 1 to `most`.
std::optional<unsigned> count_variable(const char* name, unsigned most);

}  // namespace mstore
