#include "base/fork.hpp"

#include <pthread.h>

#include <atomic>
#include <set>
#include <thread>

namespace mstore {
namespace {

// Each side announces itself and then looks for the other, so one of them always sees the other.
std::atomic<unsigned> threads_holding_off = 0;
std::atomic<unsigned> forks_waiting = 0;
thread_local unsigned hold_depth = 0;

/// Never destroyed: other threads may still use it while the process exits.
Guarded<std::set<int>>& uninherited() {
  static auto* const descriptors = new Guarded<std::set<int>>;
  return *descriptors;
}

void pause_briefly() {
  std::this_thread::sleep_for(std::chrono::microseconds(50));
}

unsigned own_share() {
  return hold_depth > 0 ? 1 : 0;
}

void before_fork() {
  ++forks_waiting;
  while (threads_holding_off > own_share()) pause_briefly();
}

void after_fork_in_parent() {
  --forks_waiting;
}

void after_fork_in_child() {
  forks_waiting = 0;
  threads_holding_off = own_share();
  const auto descriptors = uninherited().lock();
  for (const int descriptor : *descriptors) ::close(descriptor);
  descriptors->clear();
}

[[maybe_unused]] const int fork_handlers =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

HoldOffFork::HoldOffFork(OnBehalf) {
  if (hold_depth++ == 0) ++threads_holding_off;
}

bool HoldOffFork::on_this_thread() {
  return hold_depth > 0;
}

void HoldOffFork::begin() {
  if (hold_depth++ > 0) return;
  for (++threads_holding_off; forks_waiting > 0; ++threads_holding_off) {
    --threads_holding_off;
    while (forks_waiting > 0) pause_briefly();
  }
}

void HoldOffFork::end() {
  if (--hold_depth == 0) --threads_holding_off;
}

void close_in_children(int descriptor) {
  uninherited().lock()->insert(descriptor);
}

void stop_closing_in_children(int descriptor) {
  uninherited().lock()->erase(descriptor);
}

}  // namespace mstore
