#pragma once

#include <chrono>

#include "net/call.hpp"
#include "net/http.hpp"

namespace mstore::net {

/// Whether the same request may do better later: 408, 429, 500 and 502 to 504.
bool is_transient(int status);

/// The attempts at one request. Each `again` says whether to make another, and has then already waited, for a
/// random time that doubles.
class Retry {
 public:
  /// 0 for the usual: 8 attempts over about ten seconds, but 5 if nothing listens and 3 if they time out. A
  /// call in a hurry makes at most 2.
  explicit Retry(Call call, unsigned attempts = 0) : call_(std::move(call)), attempts_(attempts) {}

  bool again(const ConnectionError& error);
  /// For an answer that the caller holds to be transient. It heeds `Retry-After`.
  bool again(const Response& response);
  /// After real progress, such as a part of a long download.
  void reset() { failures_ = timeouts_ = 0; }

 private:
  bool wait(unsigned usual_attempts, std::chrono::milliseconds at_least);

  Call call_;
  unsigned attempts_;
  unsigned failures_ = 0;
  unsigned timeouts_ = 0;
};

/// For a request with no receiver, which may be repeated whole. Gives the last answer, whatever its status.
Response send_with_retries(const Client& client, const Call& call, const Request& request,
                           unsigned attempts = 0);

}  // namespace mstore::net
