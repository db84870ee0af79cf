#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "mstore/monitor.hpp"

namespace mstore::facade {

/// Runs `work`, and returns its warnings. `heartbeat` lets the script see signals and progress: about twenty
/// times a second, and at the last moment at which a commit can be stopped. For a call that may never return,
/// `warn_now` takes each warning as it comes instead.
inline std::vector<std::string> monitored(const std::function<void()>& work,
                                          void (*heartbeat)(const Progress&),
                                          void (*warn_now)(const std::string&)) {
  using namespace std::chrono_literals;
  std::vector<std::string> warnings;
  const Monitor monitor(
      [heartbeat, next = std::chrono::steady_clock::now() + 20ms](const Progress& progress) mutable {
        if (std::chrono::steady_clock::now() < next && progress.activity != "committing") return;
        heartbeat(progress);
        // From its end, or one that waits long for the script would leave no time for the work.
        next = std::chrono::steady_clock::now() + 50ms;
      },
      [&](const std::string& message) {
        if (warn_now != nullptr) return warn_now(message);
        warnings.push_back(message);
      });
  work();
  return warnings;
}

}  // namespace mstore::facade
