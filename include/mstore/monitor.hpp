#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "mstore/export.hpp"

namespace mstore {

struct Progress {
  /// "saving", "verifying", "waiting" and so on.
  std::string_view activity;
  std::uint64_t done = 0;
  /// In bytes; 0 when unknown.
  std::uint64_t total = 0;
};

/// Watches the calls that this thread makes while the monitor lives. Monitors nest, and the innermost
/// one with a handler gets each event. Handlers run on this thread only, and must not use the store,
/// writer or model that the call is working on. A child forked inside a handler must not return from it; if
/// it does, it is ended.
class MSTORE_API Monitor {
 public:
  /// `on_progress` is called every few megabytes, and while waiting for a lock. If it throws, the call
  /// stops, cleans up and passes the exception on. `on_warning` hears what an import skipped or an export
  /// could not hold; with no handler, that goes to standard error.
  explicit Monitor(std::function<void(const Progress&)> on_progress,
                   std::function<void(const std::string&)> on_warning = nullptr);
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

 private:
  friend void report_progress(const Progress& progress);
  friend void report_warning(const std::string& message);

  std::function<void(const Progress&)> on_progress_;
  std::function<void(const std::string&)> on_warning_;
  Monitor* outer_;
};

}  // namespace mstore
