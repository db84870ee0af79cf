#include "formats/folder/attached_file.hpp"

#include "base/text.hpp"

namespace mstore {
namespace {

constexpr std::uint64_t largest_read_at_once = 1 << 20;
/// A folder may have more large files than a process may have open.
constexpr std::size_t most_kept_open = 64;

class WholeFile final : public ByteReader {
 public:
  explicit WholeFile(HeldFile file) : file_(std::move(file)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    file_.open()->read(offset, out);
  }

 private:
  HeldFile file_;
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
  } else {
    const Holding holding = descriptors++ < most_kept_open ? Holding::open : Holding::by_name;
    bytes_ = StorageData{length, nullptr, std::make_shared<WholeFile>(HeldFile(std::move(file), holding))};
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
