#include "formats/registry.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "formats/bigdl/format.hpp"
#include "formats/mxnet/format.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/refusal.hpp"
#include "formats/safetensors.hpp"
#include "formats/shard_index.hpp"

namespace mstore {
namespace {

/// What people most often have in place of a model.
std::string what_it_is(std::string_view bytes) {
  std::string start(bytes.substr(0, 512));
  std::ranges::transform(start, start.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  if (bytes.empty()) return "it is empty; a download or a save probably failed, so fetch it again";
  if (start.find("git-lfs.github.com/spec") != std::string::npos) {
    return "it is a Git LFS pointer, not the model itself; run 'git lfs pull' in its repository";
  }
  if (start.find("<!doctype html") != std::string::npos || start.find("<html") != std::string::npos) {
    return "it is an HTML page, probably an error or a login page from a download; fetch the file itself";
  }
  if (start.starts_with("<?xml"))
    return "it is an XML document, probably an error from a download; fetch it again";
  if (start.starts_with("\x1f\x8b")) return "it is compressed with gzip; unpack it first";
  if (bytes.starts_with("\x89HDF"))
    return "it is an HDF5 file, which mstore does not read; convert it to safetensors";
  if (bytes.starts_with("\x89MST"))
    return "it is a part of a store, or a damaged .mstore file; open the store itself";
  if (start.find_first_not_of('\0') == std::string::npos) {
    return "it starts with zeros; a download or a copy probably did not finish, so fetch it again";
  }
  std::vector<std::string> names = {"mstore"};
  for (const Format& format : formats()) names.emplace_back(format.name);
  return cat("it has ", bytes.size(), " bytes, starts with ", quote(bytes.substr(0, 24)),
             ", and is in none of the formats that mstore reads: ", join(names, ", "));
}

}  // namespace

std::span<const Format> formats() {
  static const std::vector<Format> all = [] {
    std::vector<Format> list = {
        {"safetensors", {".safetensors"}, safetensors::recognise, safetensors::read, safetensors::write},
        {"onnx", {".onnx"}, onnx::recognise, onnx::read, onnx::write},
    };
    for (const std::vector<Format>& family : {mxnet::formats(), bigdl::formats()})
      list.insert(list.end(), family.begin(), family.end());
    return list;
  }();
  return all;
}

Contents read_shard(const InputFile& input, Inputs& inputs) {
  for (const Format& format : formats()) {
    if (format.recognise(input.bytes()))
      return naming_file(input.path(), [&] { return format.read(input, inputs); });
  }
  input.fail(what_it_is(input.bytes()));
}

Contents read_foreign(const InputFile& input, Inputs& inputs) {
  const bool known =
      std::ranges::any_of(formats(), [&](const Format& format) { return format.recognise(input.bytes()); });
  if (!known && looks_like_json(input.bytes())) return read_sharded(input, inputs);
  return read_shard(input, inputs);
}

}  // namespace mstore
