#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "mstore/monitor.hpp"

namespace mstore::facade {

/// Runs `work`, and returns its warnings. `heartbeat` lets the script see signals and progress: about twenty
/// times a second, and at the last moment at which a commit can be stopped.
inline std::vector<std::string> watch(const std::function<void()>& work, void (*heartbeat)(const Progress&)) {
  using namespace std::chrono_literals;
  std::vector<std::string> warnings;
  const Monitor monitor(
      [heartbeat, next = std::chrono::steady_clock::now() + 20ms](const Progress& progress) mutable {
        const auto now = std::chrono::steady_clock::now();
        if (now < next && progress.activity != "committing") return;
        next = now + 50ms;
        heartbeat(progress);
      },
      [&](const std::string& message) { warnings.push_back(message); });
  work();
  return warnings;
}

}  // namespace mstore::facade
