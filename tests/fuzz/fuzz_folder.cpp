// Unpacks each input as a folder beside $MSTORE_FUZZ_FILE, uses its model as an import would, and exports it
// as a folder again. Anything but an `mstore::Error` is a finding.
//
// An input is four lines: the subfolder to open, a glob to select, one to exclude, and the subtree. Each file
// follows as `separator`, a line with its path, and its bytes. A link's line is "PATH -> TARGET".

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "api/sources.hpp"
#include "model_use.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

constexpr std::string_view separator = "\n@@@@";
constexpr std::string_view arrow = " -> ";

/// Takes what comes before `mark`, or all.
std::string take(std::string_view& text, std::string_view mark) {
  const std::string taken(text.substr(0, text.find(mark)));
  text.remove_prefix(std::min(text.size(), taken.size() + mark.size()));
  return taken;
}

/// Every path, and every link's target, lies within `root`.
void unpack(std::string_view input, const std::filesystem::path& root) {
  std::error_code ignored;
  take(input, separator);
  while (!input.empty()) {
    const std::string line = take(input, "\n");
    const std::string bytes = take(input, separator);
    std::string_view target = line;
    const std::string name = take(target, arrow);
    if (!is_safe_relative_path(name)) continue;
    std::filesystem::create_directories((root / name).parent_path(), ignored);
    if (target.empty()) {
      std::ofstream(root / name, std::ios::binary) << bytes;
    } else if (is_safe_relative_path(std::string(target))) {
      std::filesystem::create_symlink(root / target, root / name, ignored);
    }
  }
}

Globs globs_of(const std::string& line) {
  return line.empty() ? Globs() : Globs{line, "*.json"};
}

void use_folder(std::string_view input, const std::filesystem::path& scratch) {
  const std::string subfolder = take(input, "\n");
  const Globs select = globs_of(take(input, "\n"));
  ImportOptions taking;
  if (std::string glob = take(input, "\n"); !glob.empty()) taking.exclude = {std::move(glob)};
  taking.subtree = input.substr(0, input.find('\n'));
  if (!subfolder.empty() && !is_safe_relative_path(subfolder)) return;
  unpack(input, scratch / "in");
  const std::filesystem::path source = scratch / "in" / subfolder;
  const Model model = open_to_copy(source, select, taking);
  if (!use_model(model)) return;
  export_model(model, scratch / "out", "folder");
  use_model(open_file(source, {.mode = Mode::copy}));
}

}  // namespace
}  // namespace mstore

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const path = std::getenv("MSTORE_FUZZ_FILE");
  if (path == nullptr) throw std::runtime_error("MSTORE_FUZZ_FILE is not set; run tools/fuzz");
  const std::filesystem::path scratch = std::filesystem::absolute(path).replace_filename("unpacked");
  std::filesystem::remove_all(scratch);
  std::filesystem::create_directories(scratch / "in");
  const mstore::Monitor silence(nullptr, [](const std::string& /*warning*/) {});
  try {
    mstore::use_folder({reinterpret_cast<const char*>(data), size}, scratch);
  } catch (const mstore::Error&) {
    return 0;
  }
  return 0;
}
