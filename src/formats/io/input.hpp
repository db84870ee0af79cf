#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/stretch.hpp"
#include "model/storage_data.hpp"
#include "mstore/model.hpp"
#include "os/mapping.hpp"
#include "tensor/numbers.hpp"

namespace mstore {

enum class Reading : std::uint8_t { mapped, unmapped };

/// A foreign file.
class InputFile {
 public:
  explicit InputFile(os::File file, Reading reading = Reading::unmapped, Holding holding = Holding::open);

  std::shared_ptr<const os::File> file() const { return file_.open(); }
  const std::string& path() const { return file_.path(); }
  Stretch bytes() const { return bytes_; }
  std::uint64_t offset_of(const std::byte* address) const {
    return static_cast<std::uint64_t>(address - bytes_.begin_address());
  }

  /// Throws a `FormatError` that names the file.
  [[noreturn]] void fail(const std::string& cause) const;
  /// Fails with both sizes if the file ends before these bytes do.
  Stretch slice(std::uint64_t offset, std::uint64_t length, std::string_view what) const;
  /// Part of the file as a buffer of its own, so that its tensors are compacted with no neighbour's.
  /// Unless the file is mapped, only `TensorView::read` can reach its bytes.
  Buffer buffer(Stretch part) const;
  /// Frees what `Stretch::read` has kept.
  void forget_what_was_read() const;

 private:
  HeldFile file_;
  /// The mapping, or else `unmapped_`.
  std::shared_ptr<const void> owner_;
  UnmappedFile* unmapped_ = nullptr;
  Stretch bytes_;
};

/// A zip member that is used in place. Its CRC is checked only on request, since that reads all of it.
struct StoredMember {
  const InputFile* file;
  std::string name;
  Stretch bytes;
  std::uint32_t crc;
};

/// The files that one model is read from.
class Inputs {
 public:
  explicit Inputs(Reading reading = Reading::unmapped) : reading_(reading) {}

  Reading reading() const { return reading_; }
  const InputFile& add(os::File file, Holding holding = Holding::open);
  const InputFile& open(const std::string& path) { return add(os::File::open(path)); }
  void add_member(StoredMember member);
  /// Once every file is parsed.
  void forget_what_was_read();

  const std::deque<InputFile>& files() const { return files_; }
  std::vector<const StoredMember*> members() const;
  /// Null if `address` lies in none.
  const InputFile* file_at(const std::byte* address) const;
  const StoredMember* member_at(const std::byte* address) const;

 private:
  Reading reading_;
  std::deque<InputFile> files_;
  /// By where their bytes end.
  std::map<const std::byte*, const InputFile*> files_by_end_;
  std::map<const std::byte*, StoredMember> members_by_end_;
};

/// What a format's reader finds. Its tensors point into the `Inputs`.
struct Contents {
  std::string format;
  Value tree;
  Attachments attachments;
  /// The files have a checksum for every tensor.
  bool checksummed = false;
  /// More attached files, which are read on use.
  std::map<std::string, StorageData> unread_files;
};

/// The reader of a tensor that is made from bytes in the inputs.
class DerivedInput : public ByteReader {
 public:
  virtual std::vector<const std::byte*> addresses() const = 0;
};

/// `tensor` with its values converted as they are read.
TensorView converted_input(const TensorView& tensor, Conversion conversion);
/// Where a reader found a tensor's bytes. Null if they are inflated as they are read.
std::vector<const std::byte*> addresses_in_input(const TensorView& tensor);

/// In the order of a model's entries. Unlike `for_each_leaf` it builds no names, whose length is not checked
/// yet.
void for_each_tensor(const Value& tree, const std::function<void(const TensorView&)>& visit);

}  // namespace mstore
