// Opens each input as the file $MSTORE_FUZZ_FILE, whose folder holds any companions that its format needs,
// and uses the model as an import and an export would. Anything but an `mstore::Error` is a finding.

#include <cstdlib>
#include <cstring>
#include <fstream>

#include "arena/container.hpp"
#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "formats/registry.hpp"
#include "model_use.hpp"

namespace mstore {
namespace {

/// Mends a .mstore file's checksums, so that mutations reach the code behind them.
void reseal(std::string& file) {
  if (file.size() < header_size || !file.starts_with(magic::model_file)) return;
  auto header = load_unaligned<Header>(file.data());
  if (header.table_offset > file.size()) return;
  header.table_length = file.size() - header.table_offset;
  const Digest only_block = Digest::of(bytes_of(file).subspan(header.table_offset));
  header.table_checksum = Digest::of(std::as_bytes(std::span(&only_block, 1)));
  header.checksum = Digest::of(std::as_bytes(std::span(&header, 1)).first(offsetof(Header, checksum))).low;
  std::memcpy(file.data(), &header, sizeof header);
}

void use_file(const std::string& path) {
  const Model model = open_file(path);
  if (!use_model(model)) return;
  for (const Format& format : formats()) {
    if (format.name == model.format() && format.write != nullptr) format.write(model, path + ".exported");
  }
}

}  // namespace
}  // namespace mstore

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const path = std::getenv("MSTORE_FUZZ_FILE");
  if (path == nullptr) throw std::runtime_error("MSTORE_FUZZ_FILE is not set; run tools/fuzz");
  std::string file(data, data + size);
  mstore::reseal(file);
  std::ofstream(path, std::ios::binary) << file;
  const mstore::Monitor silence(nullptr, [](const std::string& /*warning*/) {});
  try {
    mstore::use_file(path);
  } catch (const mstore::Error&) {
    return 0;
  }
  return 0;
}
