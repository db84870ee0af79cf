#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "mstore/error.hpp"
#include "net/call.hpp"

namespace mstore::net {

struct Response {
  int status = 0;
  /// By their names in lower case.
  std::map<std::string, std::string> headers;
  /// Unless a receiver took it.
  std::string body;
  /// When the headers came, by this host's clock.
  std::chrono::system_clock::time_point arrived;

  bool ok() const { return status / 100 == 2; }
  bool is_redirect() const;
  /// Empty if there is none.
  std::string header(const std::string& name) const;
};

struct Request {
  std::string method = "GET";
  /// Escaped already.
  std::string url;
  std::vector<std::pair<std::string, std::string>> headers;
  std::span<const std::byte> body;
  /// Told of each part of `body` that has gone out.
  std::function<void(std::uint64_t bytes)> on_sent;
  /// Takes the body of a 2xx answer, part by part. What it throws ends the request, and is passed on.
  std::function<void(const Response& head, std::span<const std::byte> part)> on_received;
  /// A longer body that no receiver takes is a `RemoteError` for a 2xx answer, and is cut short otherwise.
  std::uint64_t most_bytes = 1 << 20;
  /// Past any proxy, for a service of this host.
  bool direct = false;
  /// Takes a user and password for this host from `~/.netrc`.
  bool netrc = false;
  /// In place of `patience(call)`.
  std::optional<std::chrono::milliseconds> timeout;
};

/// No whole answer came. The message is "cannot reach ORIGIN: CAUSE" or the like, and holds no secret.
class ConnectionError : public RemoteError {
 public:
  enum class Kind : std::uint8_t {
    /// The name is unknown, or nothing listens.
    refused,
    connect_timeout,
    stalled,
    cut,
    /// Trying again cannot help, as with a certificate that is not trusted.
    lasting,
  };

  ConnectionError(Kind kind, const std::string& message) : RemoteError(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

/// How long a request may make no progress: MSTORE_TIMEOUT seconds or else 30, and at most 2 in a hurry.
std::chrono::milliseconds patience(const Call& call);

/// Sends requests through libcurl, which is loaded for the first, and keeps their connections. Thread-safe,
/// and a forked child opens connections of its own.
class Client {
 public:
  /// An empty `ca_bundle` means the usual variables, and then the system's.
  explicit Client(std::string ca_bundle = "");
  ~Client();

  /// One attempt, which follows no redirect and gives any status. It counts the request and reports while it
  /// waits. Throws `ConnectionError` if the connection fails, stalls or is cut, and `UnsupportedError`
  /// without libcurl.
  Response send(const Call& call, const Request& request) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace mstore::net
