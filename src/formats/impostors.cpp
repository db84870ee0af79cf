#include "formats/impostors.hpp"

#include <algorithm>
#include <array>

#include "formats/io/json.hpp"
#include "formats/io/refusal.hpp"
#include "formats/zip/archive.hpp"

namespace mstore {
namespace {

struct KnownMagic {
  std::size_t offset;
  std::string_view magic;
  std::string_view answer;
};

constexpr std::string_view old_ggml =
    "it is in a GGML format from before GGUF; convert it to GGUF with llama.cpp";

constexpr auto known_magics = std::to_array<KnownMagic>({
    {0, "\x1f\x8b", "it is compressed with gzip; unpack it first"},
    {0, "BZh", "it is compressed with bzip2; unpack it first"},
    {0,
     "\xfd"
     "7zXZ",
     "it is compressed with xz; unpack it first"},
    {0, "\x28\xb5\x2f\xfd", "it is compressed with Zstandard; unpack it first"},
    {0, "7z\xbc\xaf", "it is a 7-Zip archive; unpack it first"},
    {257, "ustar",
     "it is a tar archive; unpack it first, or if PyTorch 0.1 wrote it, save it again with torch"},
    {0, "\x89HDF", "it is an HDF5 file, which mstore does not read; convert it to safetensors"},
    {4, "TFL3", "it is a TensorFlow Lite model, which mstore does not read; convert it to ONNX"},
    {4, "ORTM", "it is in ONNX Runtime's own .ort format; use the .onnx file that it was made from"},
    {0, "lmgg", old_ggml},
    {0, "fmgg", old_ggml},
    {0, "tjgg", old_ggml},
    {0, "\x89MST", "it is a part of a store, or a damaged .mstore file; open the store itself"},
});

std::string what_archive_holds(Stretch bytes) try {
  if (zip::holds(bytes, "model.weights.h5"))
    return "it is a Keras archive, which mstore does not read; convert it to safetensors";
  if (zip::holds(bytes, "/archive_format"))
    return "it is a torch.export archive, which holds code; save the module's state_dict() with torch.save";
  std::vector<std::string> names;
  for (const zip::Entry& entry : zip::entries(bytes)) names.emplace_back(entry.name);
  return cat("it is a zip archive of ", quote_some(names),
             ", and neither a PyTorch file nor a .npz; unpack it first");
} catch (const std::runtime_error& cause) {
  return cause.what();
}

}  // namespace

std::optional<std::string> failed_download(Stretch bytes) {
  const std::string start = lower_case(bytes.head(512));
  if (bytes.empty()) return "it is empty; a download or a save probably failed, so fetch it again";
  if (start.find("git-lfs.github.com/spec") != std::string::npos)
    return "it is a Git LFS pointer, not the model itself; run 'git lfs pull' in its repository";
  if (start.starts_with("/annex/objects/"))
    return "it is a git-annex pointer, not the model itself; run 'git annex get' in its repository";
  if (start.find("<!doctype html") != std::string::npos || start.find("<html") != std::string::npos)
    return "it is an HTML page, probably an error or a login page from a download; fetch the file itself";
  if (start.starts_with("<?xml"))
    return "it is an XML document, probably an error from a download; fetch it again";
  if (start.find_first_not_of('\0') == std::string::npos)
    return "it starts with zeros; a download or a copy probably did not finish, so fetch it again";
  try {
    if (zip::recognise(bytes)) zip::entries(bytes);
  } catch (const Malformed& cause) {
    return cat(cause.what(), "; it is cut short or damaged, so copy or download it again");
  } catch (const Unholdable&) {
    return {};
  }
  return {};
}

std::optional<std::string> pointer_to_version(Stretch bytes) {
  constexpr std::uint64_t longest = 64 << 10;
  if (bytes.size() > longest || !bytes.starts_with(R"({"mstore": ")")) return {};
  try {
    const Value fields = parse_json(bytes.read(), "");
    return cat("it only points to ", quote(fields["mstore"].as<std::string>()),
               ", in the store that the trainer saved to; load, export or copy that version");
  } catch (const FormatError&) {
    return {};
  }
}

std::optional<std::string> other_kind_of_file(Stretch bytes) {
  if (std::optional<std::string> answer = pointer_to_version(bytes)) return answer;
  for (const KnownMagic& known : known_magics) {
    if (bytes.size() > known.offset && bytes.substr(known.offset).starts_with(known.magic))
      return std::string(known.answer);
  }
  if (zip::recognise(bytes)) return what_archive_holds(bytes);
  if (bytes.starts_with("```") || bytes.starts_with("//") || bytes.starts_with("/*"))
    return "it starts with a comment or a Markdown fence, which JSON does not allow; if it is JSON, delete "
           "those lines";
  if (const std::string_view start = bytes.head(3);
      start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    return "it is a Python pickle that torch.save did not write; if you trust it, load it in Python and save "
           "its "
           "arrays with mstore.save_file";
  }
  return {};
}

}  // namespace mstore
