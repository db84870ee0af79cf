#include "formats/weight_files.hpp"

#include <algorithm>

#include "formats/folder_layout.hpp"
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

}  // namespace

FileRole role_of(const std::string& path) {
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
                      (!ends_with_any(name, {".bin", ".pt", ".pth", ".ckpt", ".model"}) ||
                       (is_named_as_weights(name) && is_or_was_a_model(path)));
    return {sure ? Kind::weights : Kind::possible_weights, 2 * i + 1};
  }
  const bool unreadable = ends_with_any(
      file, {".onnx_data", ".onnx.data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".mstore"});
  return {unreadable ? Kind::unreadable : Kind::other};
}

std::string_view weights_stem(std::string_view name) {
  const std::string_view file = without_index_suffix(name);
  return file.substr(0, file.rfind('.'));
}

}  // namespace mstore
