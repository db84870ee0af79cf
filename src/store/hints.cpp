#include "store/hints.hpp"

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {

std::optional<std::string> read_hint(const std::string& path) {
  try {
    const std::optional<os::File> file = os::File::open_if_present(path);
    if (!file || file->status().size < sizeof(Digest)) return {};
    Digest checksum;
    std::string bytes(file->status().size - sizeof checksum, '\0');
    file->read(0, std::as_writable_bytes(std::span(&checksum, 1)));
    file->read(sizeof checksum, std::as_writable_bytes(std::span(bytes)));
    if (Digest::of(bytes_of(bytes)) == checksum) return bytes;
  } catch (const Error&) {
    // As if it were missing.
  }
  return {};
}

void write_hint(const StoreDirectory& store, const std::string& path, std::span<const std::byte> bytes) {
  try {
    if (!os::status(store.tmp())) return;
    for (std::size_t end = store.root().size(); (end = path.find('/', end + 1)) != std::string::npos;)
      store.file_system().make_directory(path.substr(0, end));
    // Without the store's lock, gc may take it for litter.
    os::StagedFile staged = store.stage(path);
    const Digest checksum = Digest::of(bytes);
    store.file_system().write_all(staged.file(), 0, std::as_bytes(std::span(&checksum, 1)));
    if (!bytes.empty()) store.file_system().write_all(staged.file(), sizeof checksum, bytes);
    staged.publish();
  } catch (const SystemError&) {
    // The store may be read-only, or its disk full.
  }
}

std::vector<std::string> list_hints(const std::string& folder) {
  try {
    return os::list_directory(folder);
  } catch (const SystemError&) {
    return {};
  }
}

}  // namespace mstore
