#include "mstore/error.hpp"

#include <system_error>

#include "base/text.hpp"

namespace mstore {

SystemError::SystemError(int code, const std::string& action, std::string path)
    : Error(cat("cannot ", action, " ", quote(path), ": ", std::generic_category().message(code))),
      code_(code),
      path_(std::move(path)) {}

}  // namespace mstore
