#pragma once

#include <sys/types.h>

#include <string>

#include "os/file.hpp"

namespace mstore::os {

/// A file under a temporary name, which `publish` renames into place. Otherwise it is removed.
class StagedFile {
 public:
  /// In a directory that someone else sweeps.
  static StagedFile inside(const std::string& directory, std::string destination);
  /// Next to the destination, clearing away what a killed writer left there. A link is followed.
  static StagedFile beside(const std::string& destination);

  StagedFile(StagedFile&& other) noexcept;
  StagedFile& operator=(StagedFile&&) = delete;
  ~StagedFile();

  const File& file() const { return file_; }
  const std::string& destination() const { return destination_; }
  void sync() const;
  /// The directory is the caller's to sync.
  void publish();
  /// Syncs the file, publishes it and syncs its directory.
  void publish_durably();

 private:
  StagedFile(File file, std::string destination);

  File file_;
  std::string destination_;
  /// Zero once there is nothing to remove. A forked child leaves the file alone.
  pid_t owner_;
};

}  // namespace mstore::os
