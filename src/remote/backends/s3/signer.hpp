#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include "net/http.hpp"
#include "net/url.hpp"

namespace mstore::remote::s3 {

struct Credentials {
  /// Empty for none: requests then go unsigned.
  std::string id;
  std::string secret;
  std::string token;
  std::optional<std::chrono::sys_seconds> expiry;
  /// For messages, such as "the profile 'prod' in '/home/me/.aws/credentials'".
  std::string source;
};

/// Google's service heeds conditions only under its own names for the same signature.
enum class Dialect : std::uint8_t { amazon, google };

struct Signing {
  Dialect dialect = Dialect::amazon;
  std::string region;
  std::chrono::system_clock::time_point time;
  /// The body's SHA-256.
  std::string payload_hash;
};

/// Escaped and ordered as a signature needs it.
std::string canonical_query(const std::map<std::string, std::string>& parameters);

/// Adds the headers of Signature Version 4. The URL's path must come from `net::escape`, its query from
/// `canonical_query`, and the headers' names must be in lower case.
void sign(net::Request& request, const net::Url& url, const Credentials& credentials, const Signing& signing);

}  // namespace mstore::remote::s3
