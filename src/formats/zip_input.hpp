#pragma once

#include "formats/input.hpp"
#include "formats/zip.hpp"

namespace mstore::zip {

/// The members of an archive that is being read as a model.
class Input {
 public:
  explicit Input(const InputFile& file) : file_(file), entries_(zip::entries(file.bytes())) {}

  const std::vector<Entry>& entries() const { return entries_; }
  /// In place if the member is stored; otherwise inflated now, within a limit for the whole archive.
  Buffer buffer(const Entry& entry);
  /// For a deflated member.
  std::shared_ptr<const ByteReader> reader(const Entry& entry) const;
  /// A copy of up to `length` bytes from the start.
  std::string head(const Entry& entry, std::uint64_t length) const;

 private:
  const InputFile& file_;
  std::vector<Entry> entries_;
  std::uint64_t inflated_ = 0;
};

}  // namespace mstore::zip
