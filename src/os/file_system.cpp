#include "os/file_system.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "mstore/error.hpp"
#include "os/direct.hpp"

namespace mstore::os {

FileSystem& FileSystem::real() {
  // Never destroyed: other threads may still write while the process exits.
  static auto* const only = new FileSystem;
  return *only;
}

File FileSystem::create(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) throw SystemError(errno, "create", path);
  return {descriptor, path};
}

std::optional<File> FileSystem::open_direct(const File& file) {
  return reopen_direct(file, true);
}

std::size_t FileSystem::write(const File& file, std::uint64_t offset, std::span<const iovec> pieces) {
  const ssize_t written = TEMP_FAILURE_RETRY(::pwritev(
      file.descriptor(), pieces.data(), static_cast<int>(pieces.size()), static_cast<off_t>(offset)));
  if (written < 0) throw SystemError(errno, "write", file.path());
  return static_cast<std::size_t>(written);
}

void FileSystem::truncate(const File& file, std::uint64_t size) {
  if (TEMP_FAILURE_RETRY(::ftruncate(file.descriptor(), static_cast<off_t>(size))) != 0) {
    throw SystemError(errno, "write", file.path());
  }
}

void FileSystem::sync(const File& file) {
  if (TEMP_FAILURE_RETRY(::fdatasync(file.descriptor())) != 0) throw SystemError(errno, "sync", file.path());
}

void FileSystem::sync_directory(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // A directory that may be entered but not listed cannot be synced by anyone but its owner.
  if (descriptor < 0 && errno == EACCES) return;
  if (descriptor < 0) throw SystemError(errno, "sync", path);
  const File directory(descriptor, path);
  // EINVAL: this file system has no such call for directories.
  if (TEMP_FAILURE_RETRY(::fsync(descriptor)) != 0 && errno != EINVAL) throw SystemError(errno, "sync", path);
}

void FileSystem::rename(const std::string& from, const std::string& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) throw SystemError(errno, "replace", to);
}

void FileSystem::remove(const std::string& path) {
  if (std::remove(path.c_str()) != 0 && errno != ENOENT) throw SystemError(errno, "remove", path);
}

bool FileSystem::make_directory(const std::string& path) {
  if (::mkdir(path.c_str(), 0777) == 0) return true;
  if (errno != EEXIST) throw SystemError(errno, "create", path);
  return false;
}

void FileSystem::write_all(const File& file, std::uint64_t offset, std::span<iovec> pieces) {
  while (!pieces.empty()) {
    const std::size_t written = write(file, offset, pieces);
    offset += written;
    pieces = remainder(pieces, written);
  }
}

void FileSystem::write_all(const File& file, std::uint64_t offset, std::span<const std::byte> bytes) {
  iovec piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
  write_all(file, offset, std::span(&piece, 1));
}

std::vector<std::string> FileSystem::make_directories(const std::string& path) {
  if (status(path)) return {};
  std::vector<std::string> made = make_directories(parent_of(path));
  if (make_directory(path)) made.push_back(path);
  sync_directory(parent_of(path));
  return made;
}

void FileSystem::remove_quietly(const std::string& path) noexcept {
  try {
    remove(path);
  } catch (const std::exception&) {
    // The next gc, or the next save to the same path, removes it.
  }
}

}  // namespace mstore::os
