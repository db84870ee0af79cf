#pragma once

#include <functional>
#include <optional>
#include <string>

#include "mstore/watch.hpp"
#include "net/call.hpp"

namespace mstore {

/// What a watch looks at.
struct WatchSource {
  std::string ref;
  /// The remote; empty for a store that is watched itself.
  std::string location;
  /// The store or cache on this host, if there is one. Its failures are no outage.
  std::string local_root;
  /// What the ref names now.
  std::function<Version(const net::Call&)> look;
  /// Makes ready what `look` has just given, and returns what it made ready, which may be later. Optional.
  std::function<Version(const net::Call&, const Version&)> fetch;
  /// What to start with in an outage. Optional.
  std::function<std::optional<Version>()> last_known;
};

struct WatchAccess {
  /// Throws if the ref or the options are malformed.
  static Watch make(WatchSource source, const WatchOptions& options);
};

}  // namespace mstore
