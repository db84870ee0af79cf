#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "os/file.hpp"

namespace mstore {

/// A model may have more files than a process may have open, so some are held only by name.
enum class Holding : std::uint8_t { open, by_name };

class HeldFile {
 public:
  HeldFile(os::File file, Holding holding);

  const std::string& path() const { return path_; }
  /// When it was first opened.
  std::uint64_t size() const { return status_.size; }
  /// Fails if it is held by name, and has since been changed or removed.
  std::shared_ptr<const os::File> open() const;

 private:
  std::string path_;
  os::Status status_;
  std::shared_ptr<const os::File> kept_;
};

}  // namespace mstore
