#include "base/report.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/fork.hpp"

namespace mstore {
namespace {

thread_local Monitor* innermost = nullptr;

/// Ends a child that was forked in a handler and comes back from it. The call's threads and locks stayed with
/// the parent, so the child can neither finish the call nor unwind it, and would write into the parent's
/// files.
class ForkTrap {
 public:
  ~ForkTrap() {
    if (owner_.is_this_process()) return;
    std::fputs("mstore: a process forked inside a handler cannot go on with its parent's call\n", stderr);
    ::_exit(EXIT_FAILURE);
  }

 private:
  Owner owner_;
};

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
    if (!monitor->on_progress_) continue;
    const ForkTrap trap;
    return monitor->on_progress_(progress);
  }
}

void report_warning(const std::string& message) {
  for (const Monitor* monitor = innermost; monitor != nullptr; monitor = monitor->outer_) {
    if (!monitor->on_warning_) continue;
    const ForkTrap trap;
    return monitor->on_warning_(message);
  }
  std::fprintf(stderr, "mstore: warning: %s\n", message.c_str());
}

void report_notice(const std::string& message) {
  // On a terminal, it takes the line of any progress bar.
  std::fprintf(stderr, "%smstore: %s\n", ::isatty(STDERR_FILENO) != 0 ? "\r\033[K" : "", message.c_str());
}

}  // namespace mstore
