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

#include "net/call.hpp"

namespace mstore::net {

struct Response {
  int status = 0;
  /// By their names in lower case.
  std::map<std::string, std::string> headers;
  /// Unless a receiver took it.
  std::string body;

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
};

/// Sends requests through libcurl, which is loaded for the first, and keeps their connections. Thread-safe,
/// and a forked child opens connections of its own.
class Client {
 public:
  /// An empty `ca_bundle` means the usual variables, and then the system's.
  explicit Client(std::string ca_bundle = "");
  ~Client();

  /// One attempt, which follows no redirect and gives any status. It counts the request and reports while it
  /// waits. Throws a `RemoteError` with the status 0 if the connection fails, stalls or is cut.
  Response send(const Call& call, const Request& request) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace mstore::net
