#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "net/http.hpp"
#include "net/retry.hpp"
#include "remote/backend.hpp"

namespace mstore::remote {

/// What a bucket and a web server share: reading objects over HTTP, and the server's clock.
class WebBackend : public Backend {
 public:
  std::chrono::system_clock::time_point now() const override;
  Got get(const Call& call, const Get& request) override;

 protected:
  /// One attempt at an object, with whatever redirects and credentials it takes. It fills in the URL.
  virtual net::Response attempt(const Call& call, const std::string& key, net::Request request) = 0;
  virtual net::Retry retry(const Call& call) { return net::Retry(call); }
  virtual bool may_pass(const net::Response& response) const { return net::is_transient(response.status); }
  virtual bool says_missing(const net::Response& response) const = 0;
  /// `action` is a verb, such as "read".
  virtual RemoteError refusal(std::string_view action, const std::string& key,
                              const net::Response& response) = 0;
  virtual std::string tag_of(const net::Response& head, std::string_view body) const = 0;
  /// What If-None-Match may say for a tag. Empty if the server cannot be asked.
  virtual std::string etag_in(const std::string& tag) const = 0;

  /// Each answer comes here.
  void note_date(const net::Response& response);
  /// "cannot read 'LOCATION/KEY': ".
  std::string cannot(std::string_view action, const std::string& key) const;

 private:
  Got get_fresh(const Call& call, const Get& request);
  Got get_resuming(const Call& call, const Get& request);

  std::atomic<std::int64_t> seconds_ahead_ = 0;
  std::atomic<bool> warned_of_ranges_ = false;
};

/// Of a `Content-Range` header.
struct ContentRange {
  std::uint64_t first = 0;
  std::uint64_t last = 0;
  std::optional<std::uint64_t> total;

  static std::optional<ContentRange> parse(std::string_view text);
};

}  // namespace mstore::remote
