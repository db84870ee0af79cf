#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace mstore::os {

/// Enough of `stat` to tell whether a path still names the same, unchanged file.
struct Status {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  std::int64_t modified = 0;
  unsigned mode = 0;

  bool is_directory() const;
  bool is_regular() const;
  bool same_file(const Status& other) const { return device == other.device && inode == other.inode; }
};

/// Follows links. Empty if nothing is there; any other failure throws.
std::optional<Status> status(const std::string& path);

/// Sorted names; none if the directory is missing.
std::vector<std::string> list_directory(const std::string& path);

std::string parent_of(const std::string& path);
/// A path as the user gave it, made absolute. A leading `~/` is the home directory.
std::string absolute(const std::string& path);

/// What is left of `pieces` once a call has moved `done` bytes.
std::span<iovec> remainder(std::span<iovec> pieces, std::size_t done);

/// An open descriptor, with its path for messages. Reads are thread-safe.
class File {
 public:
  File() = default;
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  /// Opens a regular file for reading.
  static File open(const std::string& path);
  static std::optional<File> open_if_present(const std::string& path);

  int descriptor() const { return descriptor_; }
  const std::string& path() const { return path_; }
  Status status() const;

  /// Fills `out`. A file that ends first is corrupt.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  /// Uses up `pieces`, of which none may be empty.
  void read(std::uint64_t offset, std::span<iovec> pieces) const;
  /// Asks the kernel to drop clean cached pages.
  void drop_cache(std::uint64_t offset, std::uint64_t length) const;

 private:
  int descriptor_ = -1;
  std::string path_;
};

}  // namespace mstore::os
