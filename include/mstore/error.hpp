#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "mstore/export.hpp"

namespace mstore {

/// The base of everything that mstore throws. `what()` names the file, the cause and the way out.
class MSTORE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// No such store, name, tag, version or tensor.
class MSTORE_API NotFoundError : public Error {
 public:
  using Error::Error;
};

/// A file is not in a format that mstore knows, or breaks the rules of its format.
class MSTORE_API FormatError : public Error {
 public:
  using Error::Error;
};

/// Something that mstore wrote has been cut short, changed or lost.
class MSTORE_API CorruptError : public Error {
 public:
  using Error::Error;
};

/// Valid input that cannot be held: an unknown type, a later format version, or a size past a limit.
class MSTORE_API UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// Another writer came first, the store is busy, or a name is ambiguous.
class MSTORE_API ConflictError : public Error {
 public:
  using Error::Error;
};

/// The caller passed something malformed, or used a handle after closing it.
class MSTORE_API ArgumentError : public Error {
 public:
  using Error::Error;
};

/// A system call failed.
class MSTORE_API SystemError : public Error {
 public:
  SystemError(int code, const std::string& action, std::string path);

  /// The `errno` value.
  int code() const { return code_; }
  const std::string& path() const { return path_; }

 private:
  int code_;
  std::string path_;
};

/// The network or a remote's service failed.
class MSTORE_API RemoteError : public Error {
 public:
  explicit RemoteError(const std::string& message, int status = 0, std::string code = "")
      : Error(message), status_(status), code_(std::move(code)) {}

  /// HTTP's; 0 if no answer came.
  int status() const { return status_; }
  /// The service's own, such as "AccessDenied"; empty if it gave none.
  const std::string& code() const { return code_; }

 private:
  int status_;
  std::string code_;
};

}  // namespace mstore
