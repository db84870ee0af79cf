#include "os/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/report.hpp"
#include "mstore/error.hpp"

namespace mstore::os {

FileLock::FileLock(std::string path) : path_(std::move(path)) {
  const HoldOffFork hold;
  descriptor_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const int cause = errno;
  // Only NFS needs write access for a lock, and the file may be another user's.
  if (descriptor_ < 0 && cause == EACCES) descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw SystemError(cause, "lock", path_);
  close_in_children(descriptor_);
}

FileLock::~FileLock() {
  if (!owner_.is_this_process()) return;
  const HoldOffFork hold;
  // Closing alone would leave it held by a child that has yet to close its copy.
  ::flock(descriptor_, LOCK_UN);
  stop_closing_in_children(descriptor_);
  ::close(descriptor_);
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

}  // namespace mstore::os
