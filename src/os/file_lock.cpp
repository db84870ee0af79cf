#include "os/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <thread>
#include <utility>

#include "base/report.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore::os {
namespace {

using namespace std::chrono_literals;

struct stat examine(int descriptor, const std::string& path) {
  struct stat found{};
  if (::fstat(descriptor, &found) != 0) throw SystemError(errno, "examine", path);
  return found;
}

std::chrono::nanoseconds time_since_change(const struct stat& file) {
  return std::chrono::abs(std::chrono::system_clock::now().time_since_epoch() -
                          std::chrono::seconds(file.st_mtim.tv_sec) -
                          std::chrono::nanoseconds(file.st_mtim.tv_nsec));
}

/// Those that the kernel lists, which leaves out other hosts and containers.
std::vector<std::string> holders_of(const struct stat& file) {
  std::array<char, 64> identity{};
  std::snprintf(identity.data(), identity.size(), " %02x:%02x:%lu ", major(file.st_dev), minor(file.st_dev),
                file.st_ino);
  std::vector<std::string> processes;
  std::ifstream locks("/proc/locks");
  for (std::string line; std::getline(locks, line);) {
    const std::size_t end = line.find(identity.data());
    if (end == std::string::npos) continue;
    const std::size_t start = line.rfind(' ', end - 1) + 1;
    processes.push_back(line.substr(start, end - start));
  }
  return processes;
}

}  // namespace

FileLock::FileLock(std::string path) : path_(std::move(path)) {
  open();
}

FileLock::~FileLock() {
  if (owner_.is_this_process()) close();
}

void FileLock::open() {
  const HoldOffFork hold;
  descriptor_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const int cause = errno;
  // Only NFS needs write access for a lock, and the file may be another user's.
  if (descriptor_ < 0 && cause == EACCES) descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) throw SystemError(cause, "lock", path_);
  close_in_children(descriptor_);
}

void FileLock::close() {
  if (descriptor_ < 0) return;
  const HoldOffFork hold;
  // Closing alone would leave it held by a child that has yet to close its copy.
  ::flock(descriptor_, LOCK_UN);
  stop_closing_in_children(descriptor_);
  ::close(std::exchange(descriptor_, -1));
}

bool FileLock::try_acquire(Kind kind) {
  while (::flock(descriptor_, (kind == Kind::shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) {
    if (is_intact()) return true;
    close();
    open();
  }
  if (errno != EWOULDBLOCK && errno != EINTR) throw SystemError(errno, "lock", path_);
  return false;
}

void FileLock::acquire(Kind kind, const Context& context, const std::string& awaited) {
  wait_until([&] { return try_acquire(kind); }, context, awaited);
}

bool FileLock::wait_until(const std::function<bool()>& ready, const Context& context,
                          const std::string& awaited, Deadline deadline) const {
  Deadline next_notice = std::chrono::steady_clock::now() + 3s;
  // Polling, since a blocked flock can be neither timed out nor interrupted from another thread.
  for (auto pause = 100us; !ready(); pause = std::min(pause * 2, 2000us)) {
    const Deadline now = std::chrono::steady_clock::now();
    if (now >= deadline) return false;
    if (now >= next_notice) {
      const std::vector<std::string> holders = holders_of(examine(descriptor_, path_));
      report_notice(cat("waiting for ", awaited, "; ", quote(path_), " is locked",
                        holders.empty() ? "" : " by process ", join(holders, ", ")));
      next_notice = now + 60s;
    }
    context.report({"waiting for another writer"});
    std::this_thread::sleep_for(pause);
  }
  return true;
}

bool FileLock::is_intact() const {
  const struct stat held = examine(descriptor_, path_);
  const std::optional<Status> named = status(path_);
  return named && named->same_file({held.st_dev, held.st_ino});
}

bool FileLock::tend() const {
  return time_since_change(examine(descriptor_, path_)) < 100ms || ::futimens(descriptor_, nullptr) == 0;
}

bool FileLock::is_tended() const {
  return time_since_change(examine(descriptor_, path_)) < 1s;
}

}  // namespace mstore::os
