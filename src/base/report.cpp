#include "base/report.hpp"

#include <cstdio>

namespace mstore {
namespace {

thread_local Monitor* innermost = nullptr;

}  // namespace

Monitor::Monitor(std::function<void(const Progress&)> on_progress,
                 std::function<void(const std::string&)> on_warning)
    : on_progress_(std::move(on_progress)), on_warning_(std::move(on_warning)), outer_(innermost) {
  innermost = this;
}

Monitor::~Monitor() {
  innermost = outer_;
}

void report_progress(const Progress& progress) {
  for (const Monitor* monitor = innermost; monitor != nullptr; monitor = monitor->outer_) {
    if (monitor->on_progress_) return monitor->on_progress_(progress);
  }
}

void report_warning(const std::string& message) {
  for (const Monitor* monitor = innermost; monitor != nullptr; monitor = monitor->outer_) {
    if (monitor->on_warning_) return monitor->on_warning_(message);
  }
  std::fprintf(stderr, "mstore: warning: %s\n", message.c_str());
}

}  // namespace mstore
