#include "os/file_lock.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <thread>

#include "base/report.hpp"
#include "mstore/error.hpp"

namespace mstore::os {
namespace {

struct ForkState {
  std::mutex foreign_code;
  std::mutex descriptors_mutex;
  std::set<int> descriptors;
};

ForkState& fork_state() {
  // Never destroyed: other threads may still hold locks while the process exits.
  static ForkState* const state = new ForkState;
  return *state;
}

void before_fork() {
  fork_state().foreign_code.lock();
  fork_state().descriptors_mutex.lock();
}

void after_fork() {
  fork_state().descriptors_mutex.unlock();
  fork_state().foreign_code.unlock();
}

void after_fork_in_child() {
  for (const int descriptor : fork_state().descriptors) ::close(descriptor);
  fork_state().descriptors.clear();
  after_fork();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, after_fork, after_fork_in_child);

}  // namespace

FileLock::FileLock(std::string path) : path_(std::move(path)), owner_(::getpid()) {
  const std::lock_guard lock(fork_state().descriptors_mutex);
  descriptor_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const int cause = errno;
  // Only NFS needs write access for a lock, and the file may be another user's.
  if (descriptor_ < 0 && cause == EACCES) descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw SystemError(cause, "lock", path_);
  fork_state().descriptors.insert(descriptor_);
}

FileLock::~FileLock() {
  if (owner_ != ::getpid()) return;
  const std::lock_guard lock(fork_state().descriptors_mutex);
  // Closing alone would leave it held by a child that has yet to close its copy.
  ::flock(descriptor_, LOCK_UN);
  ::close(descriptor_);
  fork_state().descriptors.erase(descriptor_);
}

bool FileLock::acquire(Kind kind, Deadline deadline) {
  using namespace std::chrono_literals;
  // Polling, since a blocked flock can be neither timed out nor interrupted from another thread.
  for (auto pause = 100us;; pause = std::min(pause * 2, 2000us)) {
    if (::flock(descriptor_, (kind == Kind::shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) return true;
    if (errno != EWOULDBLOCK && errno != EINTR) throw SystemError(errno, "lock", path_);
    if (std::chrono::steady_clock::now() >= deadline) return false;
    report_progress({"waiting for another writer"});
    std::this_thread::sleep_for(pause);
  }
}

std::unique_lock<std::mutex> hold_off_fork() {
  return std::unique_lock(fork_state().foreign_code);
}

}  // namespace mstore::os
