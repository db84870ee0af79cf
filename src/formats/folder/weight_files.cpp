#include "formats/folder/weight_files.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "formats/folder/layout.hpp"
#include "formats/impostors.hpp"
#include "formats/registry.hpp"

namespace mstore {
namespace {

std::string_view without_index_suffix(std::string_view name) {
  if (name.ends_with(FolderLayout::index_suffix)) name.remove_suffix(FolderLayout::index_suffix.size());
  return name;
}

bool ends_with_any(std::string_view name, const std::vector<std::string_view>& endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

/// As "pytorch_model-00001-of-00002.bin", "adapter_model.bin" and "consolidated.00.pth" are.
bool is_named_as_weights(std::string_view name) {
  const std::string_view word = name.substr(0, name.find_first_of(".-"));
  return word == "model" || word == "consolidated" || ends_with_any(word, {"_model", "weights"});
}

bool is_or_was_a_model(const std::string& path) {
  const InputFile input(os::File::open(path));
  return format_of(input.bytes()) != nullptr || failed_download(input.bytes());
}

FileRole guess_role(const std::string& path, bool may_look_inside) {
  using Kind = FileRole::Kind;
  const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
  const std::string_view file = without_index_suffix(name);
  // transformers' Trainer keeps these pickles beside the weights.
  for (const std::string_view helper :
       {"training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state"}) {
    if (name.starts_with(helper) && !name.ends_with(".safetensors")) return {};
  }
  if (name.starts_with("openvino_") && name.ends_with(".bin")) return {Kind::unreadable};
  for (std::size_t i = 0; i < formats().size(); ++i) {
    if (!ends_with_any(file, formats()[i].extensions)) continue;
    if (file != name) return {Kind::weights, 2 * i};
    const bool sure = !ends_with_any(name, {".npy", ".npz"}) &&
                      (!ends_with_any(name, {".bin", ".pt", ".pth", ".ckpt"}) ||
                       (is_named_as_weights(name) && (!may_look_inside || is_or_was_a_model(path))));
    return {sure ? Kind::weights : Kind::possible_weights, 2 * i + 1};
  }
  const bool unreadable = ends_with_any(
      file, {".onnx_data", ".onnx.data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".mstore"});
  return {unreadable ? Kind::unreadable : Kind::other};
}

}  // namespace

FileRole role_of(const std::string& path) {
  return guess_role(path, true);
}

FileRole role_by_name(const std::string& path) {
  return guess_role(path, false);
}

std::string_view weights_stem(std::string_view name) {
  const std::string_view file = without_index_suffix(name);
  const std::size_t dot = file.rfind('.');
  const bool known = dot != std::string_view::npos && format_for_extension(file.substr(dot)) != nullptr;
  return known ? file.substr(0, dot) : file;
}

std::string safetensors_name(std::string_view path) {
  const std::size_t split = path.rfind('/') + 1;
  std::string_view stem = weights_stem(path.substr(split));
  // transformers looks for these weights under the shorter name.
  if (stem == "pytorch_model" || (stem.starts_with("pytorch_model-") && !path.ends_with(".safetensors")))
    stem.remove_prefix(stem.find('_') + 1);
  return cat(path.substr(0, split), stem, ".safetensors");
}

std::optional<std::string> stem_of_whole(std::string_view name) {
  const std::string_view stem = weights_stem(name);
  if (!matches_any({"?*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]"}, std::string(stem)))
    return {};
  if (stem.ends_with("-of-00001")) return {};
  return std::string(stem.substr(0, stem.size() - std::string_view("-00001-of-00002").size()));
}

}  // namespace mstore
