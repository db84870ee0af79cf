#pragma once

#include <string>

#include "base/fork.hpp"
#include "os/file_system.hpp"

namespace mstore::os {

/// A file under a temporary name, which `publish` renames into place. Otherwise it is removed.
class StagedFile {
 public:
  /// In a directory that someone else sweeps.
  static StagedFile inside(FileSystem& file_system, const std::string& directory, std::string destination);
  /// As `inside`, under a name of the caller's, and left there if it is not published.
  static StagedFile lasting(FileSystem& file_system, const std::string& path, std::string destination);
  /// Next to the destination, clearing away what a killed writer left there. A link is followed.
  static StagedFile beside(FileSystem& file_system, const std::string& destination);

  StagedFile(StagedFile&& other) noexcept;
  StagedFile& operator=(StagedFile&&) = delete;
  ~StagedFile();

  FileSystem& file_system() const { return file_system_; }
  const File& file() const { return file_; }
  const std::string& destination() const { return destination_; }
  void sync() const;
  /// Gives up the descriptor. Only `file().path()` and `publish` are of use afterwards.
  void close() { file_ = File(-1, file_.path()); }
  /// The directory is the caller's to sync.
  void publish();
  /// Syncs the file, publishes it and syncs its directory.
  void publish_durably();

 private:
  StagedFile(FileSystem& file_system, File file, std::string destination);

  FileSystem& file_system_;
  File file_;
  std::string destination_;
  /// Empty once there is nothing to remove.
  std::optional<Owner> owner_ = Owner();
};

}  // namespace mstore::os
