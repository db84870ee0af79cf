#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "mstore/monitor.hpp"

// What goes on during a long call: its progress bar, and the signals that stop it.
namespace mstore::cli {

/// Thrown out of a long call after SIGINT, SIGTERM or SIGHUP, so that it cleans up.
struct Interrupted {
  int signal;
};

/// Throws `Interrupted`, on any thread.
void stop_if_interrupted();

/// Sleeps, unless a signal comes.
void pause_for(std::chrono::milliseconds length);

/// Calls `work(i)` for each i below `count`, several at once, for calls that mostly wait for a remote.
void request_together(std::size_t count, const std::function<void(std::size_t)>& work);

/// Shows progress on standard error if that is a terminal, and warnings always.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

 private:
  using Clock = std::chrono::steady_clock;
  struct Sample {
    Clock::time_point time;
    std::uint64_t done = 0;
  };

  void show(const Progress& progress);
  void record(const Progress& progress, Clock::time_point now);
  /// In bytes a second. Empty until there is enough to go by.
  std::optional<double> rate(const Progress& progress, Clock::time_point now) const;

  Clock::time_point next_;
  /// The last few seconds of `activity_`, oldest first.
  std::deque<Sample> samples_;
  std::string activity_;
  Monitor monitor_;
};

}  // namespace mstore::cli
