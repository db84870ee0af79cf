#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "mstore/model.hpp"
#include "os/mapping.hpp"

namespace mstore {

/// A foreign file, mapped read-only.
class InputFile {
 public:
  explicit InputFile(os::File file);

  const os::File& file() const { return file_; }
  const std::string& path() const { return file_.path(); }
  std::string_view bytes() const;

  /// Throws a `FormatError` that names the file.
  [[noreturn]] void fail(const std::string& cause) const;
  /// Fails with both sizes if the file ends before these bytes do.
  std::string_view slice(std::uint64_t offset, std::uint64_t length, std::string_view what) const;
  /// Part of the file as a buffer of its own, so that its tensors are compacted with no neighbour's.
  Buffer buffer(std::string_view part) const;

 private:
  os::File file_;
  std::shared_ptr<os::Mapping> mapping_;
};

/// The files that one model is read from.
class Inputs {
 public:
  const InputFile& add(os::File file) { return files_.emplace_back(std::move(file)); }
  const InputFile& open(const std::string& path) { return add(os::File::open(path)); }
  const std::deque<InputFile>& files() const { return files_; }

 private:
  std::deque<InputFile> files_;
};

/// What a format's reader finds. Its tensors point into the `Inputs`.
struct Contents {
  std::string format;
  Value tree;
  Attachments attachments;
};

}  // namespace mstore
