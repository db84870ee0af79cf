#include "os/staged_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "base/digest.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore::os {
namespace {

bool still_named(const File& file) {
  const std::optional<Status> named = status(file.path());
  return named && named->same_file(file.status());
}

/// A live writer holds a lock on its temporary file, so one that can be locked is abandoned.
void remove_if_abandoned(FileSystem& file_system, const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (descriptor < 0) return;
  const File file(descriptor, path);
  if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0 && still_named(file)) file_system.remove_quietly(path);
}

std::string follow_links(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::is_symlink(path, error)) return path;
  const std::string target = std::filesystem::canonical(path, error);
  return error ? path : target;
}

}  // namespace

StagedFile::StagedFile(FileSystem& file_system, File file, std::string destination)
    : file_system_(file_system), file_(std::move(file)), destination_(std::move(destination)) {
  struct stat replaced{};
  if (::stat(destination_.c_str(), &replaced) != 0) return;
  ::fchmod(file_.descriptor(), replaced.st_mode & 0777);
  // The old mode under a new owner could shut the old owner out. Only root may keep the user too.
  const bool ours = replaced.st_uid == ::geteuid() && replaced.st_gid == ::getegid();
  if (!ours && ::fchown(file_.descriptor(), replaced.st_uid, replaced.st_gid) != 0) {
    [[maybe_unused]] const int refused = ::fchown(file_.descriptor(), ::geteuid(), replaced.st_gid);
  }
}

StagedFile::StagedFile(StagedFile&& other) noexcept
    : file_system_(other.file_system_),
      file_(std::move(other.file_)),
      destination_(std::move(other.destination_)),
      owner_(std::exchange(other.owner_, std::nullopt)) {}

StagedFile::~StagedFile() {
  if (owner_ && owner_->is_this_process()) file_system_.remove_quietly(file_.path());
}

StagedFile StagedFile::inside(FileSystem& file_system, const std::string& directory,
                              std::string destination) {
  return {file_system, file_system.create(cat(directory, "/", Digest::random().hex())),
          std::move(destination)};
}

StagedFile StagedFile::lasting(FileSystem& file_system, const std::string& path, std::string destination) {
  StagedFile staged(file_system, file_system.create(path), std::move(destination));
  staged.owner_.reset();
  return staged;
}

StagedFile StagedFile::beside(FileSystem& file_system, const std::string& destination) {
  const std::string target = follow_links(destination);
  if (const std::optional<Status> existing = status(target); existing && !existing->is_regular()) {
    if (existing->is_directory()) throw SystemError(EISDIR, "write", destination);
    throw ArgumentError(cat(quote(destination), " is a pipe or a device; name a file to write"));
  }
  const std::string stem =
      cat(parent_of(target), "/.", std::filesystem::path(target).filename().string().substr(0, 200));
  for (unsigned attempt = 0;; ++attempt) {
    const std::string path = cat(stem, ".", attempt, ".mstore-tmp");
    remove_if_abandoned(file_system, path);
    File file;
    try {
      file = file_system.create(path);
    } catch (const SystemError& error) {
      if (error.code() == EEXIST) continue;
      throw SystemError(error.code(), "write", destination);
    }
    // Another writer may have taken the new file for abandoned before the lock was ours.
    const bool taken = ::flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && still_named(file)) return {file_system, std::move(file), target};
  }
}

void StagedFile::sync() const {
  file_system_.sync(file_);
}

void StagedFile::publish() {
  file_system_.rename(file_.path(), destination_);
  owner_.reset();
}

void StagedFile::publish_durably() {
  sync();
  publish();
  file_system_.sync_directory(parent_of(destination_));
}

}  // namespace mstore::os
