#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "base/fork.hpp"
#include "net/http.hpp"
#include "remote/backends/s3/settings.hpp"
#include "remote/backends/s3/signer.hpp"

namespace mstore::remote::s3 {

/// The key in use, which one thread renews while the others go on with it. Thread-safe.
class KeyKeeper {
 public:
  using Key = std::shared_ptr<const Credentials>;

  KeyKeeper(const Settings& settings, const net::Client& client) : settings_(settings), client_(client) {}

  /// Renews one that is near its expiry.
  Key current(const net::Call& call) { return obtain(call, nullptr); }
  /// Looks again, for a key that the service has turned down. Null if that gives the same one.
  Key replace(const net::Call& call, const Key& refused);
  /// Null before the first.
  Key last() { return state_.lock()->key; }

 private:
  struct State {
    Key key;
    std::chrono::system_clock::time_point renew_at;
    /// Set while a thread looks. A forked child does not have that thread.
    std::optional<Owner> seeker;
  };

  Key obtain(const net::Call& call, const Key& refused);
  Key seek(const net::Call& call, const Key& fallback);

  const Settings& settings_;
  const net::Client& client_;
  Guarded<State> state_;
};

}  // namespace mstore::remote::s3
