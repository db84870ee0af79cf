#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <string>

#include "base/fork.hpp"
#include "net/http.hpp"
#include "remote/backends/s3/endpoints.hpp"
#include "remote/backends/s3/fault.hpp"
#include "remote/backends/s3/key_keeper.hpp"
#include "remote/backends/s3/settings.hpp"

namespace mstore::remote::s3 {

struct Operation {
  /// The whole key. Empty for the bucket itself.
  std::string key;
  std::map<std::string, std::string> query;
  /// Without its URL.
  net::Request request;
  /// The body's SHA-256, once it has been needed.
  std::string payload_hash;
};

/// The way to one bucket: its address, its key, and what the server has shown of itself. Thread-safe.
class Service {
 public:
  /// Reads the settings, and sends nothing.
  explicit Service(const std::string& bucket);

  /// One attempt. It signs again, and at once, if the answer tells of another region, a clock that is off or
  /// a key that has run out. It follows no redirect, so that no token goes to another host.
  net::Response send(const net::Call& call, Operation& operation);

  net::Url url();
  /// 0 for the usual.
  unsigned attempts() const { return attempts_; }
  bool is_google() const { return google_; }
  /// "HOST answers 403 AccessDenied (...) to the key from SOURCE; ADVICE". `permission` is the one needed.
  std::string explain(int status, const Fault& fault, std::string_view permission);

 private:
  bool learn_region(const net::Call& call, const net::Response& response, const Fault& fault,
                    const std::string& tried);

  const Settings settings_ = Settings::read();
  const BucketAddress address_;
  const unsigned attempts_;
  const net::Client client_;
  KeyKeeper keys_{settings_, client_};
  Guarded<std::string> region_;
  std::atomic<bool> google_;
  /// 0 until the server complains of this host's clock.
  std::atomic<std::int64_t> skew_seconds_ = 0;
};

}  // namespace mstore::remote::s3
