#include "checkpoint/workers.hpp"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <utility>

#include "base/report.hpp"

namespace mstore {
namespace {

/// Threads that start meanwhile inherit the mask. Perl's handlers crash on a thread that is not its own, and
/// Python's would leave the main thread asleep.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    ::sigfillset(&all);
    for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV}) ::sigdelset(&all, fault);
    ::pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

/// This thread, and those that it starts, keep their share of the processors, but do not push the caller off
/// its own as they wake.
void give_way() {
  const sched_param no_priority{};
  if (::sched_getscheduler(0) == SCHED_OTHER) ::sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

}  // namespace

void Workers::start(std::function<void()> loop) {
  const SignalsBlocked blocked;
  threads_.emplace_back([this, loop = std::move(loop)] {
    give_way();
    const EnvironmentScope scope(environment_);
    const Monitor monitor(
        [this](const Progress&) {
          if (stopping_) throw Cancelled();
        },
        [this](const std::string& message) {
          const Lock held = lock();
          warnings_.push_back(message);
        });
    loop();
  });
}

void Workers::stop() {
  {
    const Lock held = lock();
    stopping_ = true;
  }
  notify();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

bool Workers::sleep_until(Lock& lock, const std::function<bool()>& ready, Clock::time_point deadline) {
  const auto woken = [&] { return stopping_ || ready(); };
  if (deadline == Clock::time_point()) {
    changed_.wait(lock, woken);
  } else {
    changed_.wait_until(lock, deadline, woken);
  }
  return !stopping_;
}

void Workers::note_failure(const Lock& /*lock*/, std::exception_ptr failure) {
  if (!failure_ && !stopping_) failure_ = std::move(failure);
}

void Workers::await(Lock& lock, const std::function<bool()>& ready) {
  while (!changed_.wait_for(lock, std::chrono::milliseconds(50), ready)) {
    lock.unlock();
    report_progress({"waiting for a checkpoint"});
    lock.lock();
  }
}

void Workers::deliver_news() {
  Lock held = lock();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  const std::vector<std::string> warnings = std::exchange(warnings_, {});
  held.unlock();
  for (const std::string& message : warnings) report_warning(message);
}

}  // namespace mstore
