#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace mstore::net {

/// An `http` or `https` address. Its parts are escaped. `user` and `query` may be secrets.
struct Url {
  /// In lower case, as is `host`.
  std::string scheme;
  /// "NAME:PASSWORD", or empty.
  std::string user;
  /// An IPv6 address keeps its brackets.
  std::string host;
  /// Empty for the scheme's own.
  std::string port;
  /// Empty, or from its first slash.
  std::string path;
  std::string query;

  /// Escapes spaces and the like, and drops a fragment. Empty if it is malformed or has another scheme.
  static std::optional<Url> parse(std::string_view text);
  /// Where a `Location` header leads from here. It has no `user`.
  std::optional<Url> resolve(std::string_view location) const;

  /// As in a `Host` header.
  std::string authority() const;
  std::string origin() const;
  /// For messages: without `user` and `query`.
  std::string shown() const;
  /// For a request: without `user`.
  std::string text() const;
  bool host_is_an_address() const;
};

/// Text that was meant as a URL, without whatever may be a password or a query.
std::string without_secrets(std::string_view text);

/// Percent-encodes all but letters, digits, `-._~` and the characters of `keep`.
std::string escape(std::string_view text, std::string_view keep = "");
/// A malformed escape stays as it is.
std::string unescape(std::string_view text);

std::string base64(std::string_view bytes);

}  // namespace mstore::net
