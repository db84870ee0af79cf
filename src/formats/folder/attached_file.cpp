#include "formats/folder/attached_file.hpp"

#include "base/text.hpp"

namespace mstore {
namespace {

constexpr std::uint64_t largest_read_at_once = 1 << 20;
/// A folder may have more large files than a process may have open.
constexpr std::size_t most_kept_open = 64;

class KeptOpenFile final : public ByteReader {
 public:
  explicit KeptOpenFile(os::File file) : file_(std::move(file)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override { file_.read(offset, out); }

 private:
  os::File file_;
};

class ReopenedFile final : public ByteReader {
 public:
  explicit ReopenedFile(const os::File& file) : path_(file.path()), status_(file.status()) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const os::File file = os::File::open(path_);
    // A new file may get a deleted one's inode.
    if (const os::Status now = file.status(); !now.same_file(status_) || now.modified != status_.modified)
      throw CorruptError(cat(quote(path_), " was changed while its model was open; open the model again"));
    file.read(offset, out);
  }

 private:
  std::string path_;
  os::Status status_;
};

}  // namespace

AttachedFile::AttachedFile(const std::string& path, Reading reading, std::size_t& descriptors) {
  os::File file = os::File::open(path);
  const std::uint64_t length = file.status().size;
  if (length <= largest_read_at_once) {
    std::string bytes(length, '\0');
    file.read(0, std::as_writable_bytes(std::span(bytes)));
    bytes_ = Bytes(std::move(bytes));
  } else if (reading == Reading::mapped) {
    const auto mapping = os::Mapping::of(file, length, os::Access::read_only);
    bytes_ = Bytes(text_of(mapping->bytes()), mapping);
  } else if (descriptors < most_kept_open) {
    ++descriptors;
    bytes_ = StorageData{length, nullptr, std::make_shared<KeptOpenFile>(std::move(file))};
  } else {
    bytes_ = StorageData{length, nullptr, std::make_shared<ReopenedFile>(file)};
  }
}

std::uint64_t AttachedFile::size() const {
  const auto* held = std::get_if<Bytes>(&bytes_);
  return held != nullptr ? held->view().size() : std::get<StorageData>(bytes_).size;
}

void AttachedFile::add_to(Contents& contents, const std::string& name) const {
  if (const auto* held = std::get_if<Bytes>(&bytes_)) {
    contents.attachments.files[name] = *held;
  } else {
    contents.unread_files[name] = std::get<StorageData>(bytes_);
  }
}

}  // namespace mstore
