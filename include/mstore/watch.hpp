#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "mstore/version.hpp"

namespace mstore {

struct WatchOptions {
  /// Between two looks.
  std::chrono::milliseconds interval{2000};
};

/// Follows a ref, such as `NAME` or `NAME:TAG`. It waits for one that does not exist yet, and rides out a
/// remote's outages, with a warning when one begins and a notice when it ends. For one thread at a time.
class MSTORE_API Watch {
 public:
  Watch(Watch&&) noexcept;
  Watch& operator=(Watch&&) noexcept;
  ~Watch();

  /// The version that the ref names now, and from then on each that it comes to name. Only a `Monitor` that
  /// throws ends the wait.
  Version next();
  /// One look, with no wait. Empty if nothing has changed.
  std::optional<Version> poll();

 private:
  friend struct WatchAccess;
  struct State;
  explicit Watch(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace mstore
