#pragma once

#include "formats/io/input.hpp"
#include "formats/zip/archive.hpp"

namespace mstore::zip {

/// The members of an archive that is being read as a model.
class Input {
 public:
  Input(const InputFile& file, Inputs& inputs) : Input(file, file.bytes(), inputs) {}
  /// For an archive that is a part of its file.
  Input(const InputFile& file, Stretch bytes, Inputs& inputs)
      : file_(file), inputs_(inputs), entries_(zip::entries(bytes)) {}

  const std::vector<Entry>& entries() const { return entries_; }
  /// In place if the member is stored; otherwise inflated now, within a limit for the whole archive.
  Buffer buffer(const Entry& entry);
  /// In memory for as long as the model is being opened, with its CRC checked now.
  Buffer checked_buffer(const Entry& entry);
  /// For a deflated member.
  std::shared_ptr<const ByteReader> reader(const Entry& entry) const;
  /// A copy of up to `length` bytes from the start.
  std::string head(const Entry& entry, std::uint64_t length) const;
  /// Whether every member used so far has a CRC.
  bool checksummed() const { return checksummed_; }

 private:
  const InputFile& file_;
  Inputs& inputs_;
  std::vector<Entry> entries_;
  std::uint64_t inflated_ = 0;
  bool checksummed_ = true;
};

}  // namespace mstore::zip
