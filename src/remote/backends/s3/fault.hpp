#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "remote/backends/s3/xml.hpp"

namespace mstore::remote::s3 {

/// What the service says went wrong. Each part may be empty.
struct Fault {
  /// Only letters, digits and dots.
  std::string code;
  std::string message;
  std::string region;

  static Fault in(std::string_view body);
  /// Of an `Error` element.
  static Fault in(const Xml& error);

  /// "403 AccessDenied ('Access Denied.')", without those of the secrets that the service may have echoed.
  std::string describe(int status, std::initializer_list<std::string_view> secrets) const;
};

}  // namespace mstore::remote::s3
