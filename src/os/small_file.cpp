#include "os/small_file.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "os/staged_file.hpp"

namespace mstore::os {

std::optional<std::string> read_small_file(const std::string& path) {
  const std::optional<File> file = File::open_if_present(path);
  if (!file) return {};
  std::string text(std::min<std::uint64_t>(file->status().size, 1 << 20), '\0');
  file->read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void replace_small_file(FileSystem& file_system, const std::string& path, std::string_view text) {
  StagedFile staged = StagedFile::beside(file_system, path);
  file_system.write_all(staged.file(), 0, bytes_of(text));
  staged.publish_durably();
}

}  // namespace mstore::os
