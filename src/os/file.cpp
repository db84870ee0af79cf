#include "os/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "mstore/error.hpp"
#include "os/url.hpp"

namespace mstore::os {
namespace {

Status status_from(const struct stat& raw) {
  return {raw.st_dev, raw.st_ino, static_cast<std::uint64_t>(raw.st_size),
          raw.st_mtim.tv_sec * 1'000'000'000 + raw.st_mtim.tv_nsec, raw.st_mode};
}

}  // namespace

bool Status::is_directory() const {
  return S_ISDIR(mode);
}

bool Status::is_regular() const {
  return S_ISREG(mode);
}

std::optional<Status> status(const std::string& path) {
  struct stat raw{};
  if (::stat(path.c_str(), &raw) == 0) return status_from(raw);
  if (errno == ENOENT || errno == ENOTDIR) return {};
  throw SystemError(errno, "examine", path);
}

std::vector<std::string> list_directory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator at(path, error), end; !error && at != end; at.increment(error)) {
    names.push_back(at->path().filename());
  }
  if (error && error.value() != ENOENT) throw SystemError(error.value(), "list", path);
  std::sort(names.begin(), names.end());
  return names;
}

std::string parent_of(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

std::string absolute(const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    throw ArgumentError(cat(quote(path), " is not a path"));
  }
  refuse_url(path);
  if (path == "~" || path.starts_with("~/")) {
    const std::string home = environment_variable("HOME");
    if (!home.starts_with('/'))
      throw ArgumentError(cat("cannot expand ", quote(path), ", since HOME is not set; give the whole path"));
    return absolute(home + path.substr(1));
  }
  std::error_code error;
  std::filesystem::path tidy;
  // ".." stays: after a link, removing it would name another place.
  for (const auto& part : std::filesystem::absolute(path, error)) {
    if (!part.empty() && part != ".") tidy /= part;
  }
  if (error) throw SystemError(error.value(), "find", path);
  return tidy;
}

std::span<iovec> remainder(std::span<iovec> pieces, std::size_t done) {
  while (!pieces.empty() && done >= pieces[0].iov_len) {
    done -= pieces[0].iov_len;
    pieces = pieces.subspan(1);
  }
  if (done > 0) pieces[0] = {static_cast<char*>(pieces[0].iov_base) + done, pieces[0].iov_len - done};
  return pieces;
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const std::string& path) {
  std::optional<File> file = open_if_present(path);
  if (!file) throw SystemError(ENOENT, "open", path);
  return std::move(*file);
}

std::optional<File> File::open_if_present(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    if (errno == ENOENT) return {};
    throw SystemError(errno, "open", path);
  }
  File file(descriptor, path);
  const Status found = file.status();
  if (found.is_directory()) throw SystemError(EISDIR, "read", path);
  if (!found.is_regular()) {
    throw FormatError(
        cat(quote(path), " is a pipe or a device, which cannot be mapped; save it to a file first"));
  }
  return file;
}

Status File::status() const {
  struct stat raw{};
  if (::fstat(descriptor_, &raw) != 0) throw SystemError(errno, "examine", path_);
  return status_from(raw);
}

void File::read(std::uint64_t offset, std::span<std::byte> out) const {
  iovec piece{out.data(), out.size()};
  read(offset, std::span(&piece, out.empty() ? 0 : 1));
}

void File::read(std::uint64_t offset, std::span<iovec> pieces) const {
  while (!pieces.empty()) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::preadv(descriptor_, pieces.data(), static_cast<int>(pieces.size()), static_cast<off_t>(offset)));
    if (got < 0) throw SystemError(errno, "read", path_);
    if (got == 0) {
      for (const iovec& piece : pieces) offset += piece.iov_len;
      throw CorruptError(cat(quote(path_), " was cut short while open: it has ", status().size,
                             " bytes and needs ", offset, "; restore it from a copy"));
    }
    offset += static_cast<std::uint64_t>(got);
    pieces = remainder(pieces, static_cast<std::size_t>(got));
  }
}

void File::drop_cache(std::uint64_t offset, std::uint64_t length) const {
  ::posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(length), POSIX_FADV_DONTNEED);
}

}  // namespace mstore::os
