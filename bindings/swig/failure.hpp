#pragma once

#include <exception>
#include <new>
#include <string>

#include "mstore/error.hpp"

namespace mstore::facade {

/// An exception as a language needs it. `kind` is the name of its class in Python and in Perl.
struct Failure {
  std::string kind;
  std::string message;
  /// An OSError's `errno` and path, or a RemoteError's status and code.
  int number = 0;
  std::string detail;
};

inline Failure describe(const std::exception& error) {
  if (const auto* system = dynamic_cast<const SystemError*>(&error))
    return {"OSError", error.what(), system->code(), system->path()};
  if (const auto* remote = dynamic_cast<const RemoteError*>(&error))
    return {"RemoteError", error.what(), remote->status(), remote->code()};
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return {"MemoryError", "out of memory"};
  if (dynamic_cast<const NotFoundError*>(&error) != nullptr) return {"NotFoundError", error.what()};
  if (dynamic_cast<const FormatError*>(&error) != nullptr) return {"FormatError", error.what()};
  if (dynamic_cast<const CorruptError*>(&error) != nullptr) return {"CorruptError", error.what()};
  if (dynamic_cast<const UnsupportedError*>(&error) != nullptr) return {"UnsupportedError", error.what()};
  if (dynamic_cast<const ConflictError*>(&error) != nullptr) return {"ConflictError", error.what()};
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return {"ArgumentError", error.what()};
  return {"Error", error.what()};
}

}  // namespace mstore::facade
