#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <span>
#include <string>

#include "os/file.hpp"

namespace mstore::os {

/// Every call that changes a file or makes one durable. A call takes it from its `Context`. Tests replace it,
/// to fail any call and to drop what was not synced. Failures throw `SystemError`.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  static FileSystem& real();

  /// A new file, for reading and writing; it must not exist.
  virtual File create(const std::string& path);
  /// A second descriptor for a new file, whose writes bypass the page cache. Empty if that is refused.
  virtual std::optional<File> open_direct(const File& file);
  /// May write less than it was given.
  virtual std::size_t write(const File& file, std::uint64_t offset, std::span<const iovec> pieces);
  virtual void truncate(const File& file, std::uint64_t size);
  virtual void sync(const File& file);
  virtual void sync_directory(const std::string& path);
  virtual void rename(const std::string& from, const std::string& to);
  /// Removes a file or an empty directory, if it is there.
  virtual void remove(const std::string& path);
  /// False if it was already there.
  virtual bool make_directory(const std::string& path);

  void write_all(const File& file, std::uint64_t offset, std::span<iovec> pieces);
  void write_all(const File& file, std::uint64_t offset, std::span<const std::byte> bytes);
  /// Makes `path` and its missing ancestors, durably, and returns those that it made, outermost first.
  std::vector<std::string> make_directories(const std::string& path);
  /// For cleaning up after a failure, when a second one must not hide the first.
  void remove_quietly(const std::string& path) noexcept;
};

}  // namespace mstore::os
