#include "base/fork_safe_mutex.hpp"

#include <pthread.h>

#include <set>

namespace mstore {
namespace {

struct LiveMutexes {
  std::mutex guard;
  std::set<std::mutex*> all;
};

LiveMutexes& live_mutexes() {
  // Never destroyed: other threads may still use them while the process exits.
  static auto* const live = new LiveMutexes;
  return *live;
}

void lock_all() {
  live_mutexes().guard.lock();
  for (std::mutex* mutex : live_mutexes().all) mutex->lock();
}

void unlock_all() {
  for (std::mutex* mutex : live_mutexes().all) mutex->unlock();
  live_mutexes().guard.unlock();
}

[[maybe_unused]] const int mutex_fork_handlers = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard hold(live_mutexes().guard);
  live_mutexes().all.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard hold(live_mutexes().guard);
  live_mutexes().all.erase(this);
}

}  // namespace mstore
