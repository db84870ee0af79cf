#include "formats/folder/weight_files.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/text.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/rank_shards.hpp"
#include "formats/folder/layout.hpp"
#include "formats/impostors.hpp"
#include "formats/registry.hpp"

namespace mstore {
namespace {

/// "model.fp16.safetensors" for "model.safetensors.index.fp16.json", and for diffusers' former
/// "model.safetensors.fp16.index.json". Other names lose only ".index.json".
std::string without_index_suffix(std::string_view name) {
  const std::size_t index = name.rfind(".index.");
  if (index == std::string_view::npos || !name.ends_with(".json")) return std::string(name);
  for (const std::string_view extension : {".safetensors.", ".bin."}) {
    const std::size_t start = name.rfind(extension, index);
    if (start == std::string_view::npos || start + extension.size() - 1 > index) continue;
    const std::size_t end = start + extension.size() - 1;
    const std::string_view after = name.substr(index + 6, name.size() - index - 11);
    return cat(name.substr(0, start), name.substr(end, index - end), after, name.substr(start, end - start));
  }
  return std::string(name.ends_with(FolderLayout::index_suffix) ? name.substr(0, index) : name);
}

/// As "fp16", "int8", "Q4" and "O1" are.
bool names_precision(std::string_view word) {
  return matches_any(
      {"fp[0-9]*",   "bf16",    "f16",      "f32",     "float[0-9]*", "bfloat16", "half",     "int[0-9]*",
       "uint[0-9]*", "q[0-9]*", "iq[0-9]*", "tq[0-9]", "qint8",       "quint8",   "bnb4",     "mxfp4",
       "nvfp4",      "nf4",     "[48]bit",  "o[1-4]",  "quantized",   "quant",    "optimized"},
      lower_case(word));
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
  const std::string file = without_index_suffix(name);
  if (dcp::is_part_name(name)) return {Kind::checkpoint_part};
  if (dcp::is_metadata_name(name)) return {Kind::checkpoint_metadata};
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
  const bool unreadable = ends_with_any(file, {".onnx_data", ".onnx.data", ".h5", ".msgpack", ".ot",
                                               ".tflite", ".mlmodel", ".mstore"}) ||
                          matches_any({"*.onnx_data_[0-9]*"}, file);
  return {unreadable ? Kind::unreadable : Kind::other};
}

}  // namespace

FileRole role_of(const std::string& path) {
  return guess_role(path, true);
}

FileRole role_by_name(const std::string& path) {
  return guess_role(path, false);
}

WeightsName WeightsName::of(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  const std::string file = without_index_suffix(name);
  WeightsName parsed{weights_stem(name)};
  parsed.is_index = file != name;
  parsed.extension = file.substr(parsed.stem.size());
  if (const Format* format = format_for_extension(parsed.extension))
    parsed.format = static_cast<std::size_t>(format - formats().data());
  if (const std::optional<dcp::RankShardName> shard = dcp::RankShardName::of(name)) {
    parsed.stem = "model";
    parsed.parts = shard->files;
    parsed.is_rank_shard = true;
    return parsed;
  }

  // "-00001-of-00002" comes before a variant or after it.
  const std::size_t of = parsed.stem.rfind("-of-");
  if (parsed.is_index || of == std::string::npos || of == 0) return parsed;
  const std::size_t start = parsed.stem.find_last_not_of("0123456789", of - 1);
  if (start == std::string::npos || start == 0 || start + 1 == of || parsed.stem[start] != '-') return parsed;
  const char* text = parsed.stem.c_str();
  const char* end = std::from_chars(text + of + 4, text + parsed.stem.size(), parsed.parts).ptr;
  if (parsed.parts > 0) parsed.stem = parsed.stem.substr(0, start) + end;
  return parsed;
}

Library WeightsName::library() const {
  const std::string plain = stem.substr(0, stem.find('.'));
  if (extension != ".safetensors" && extension != ".bin") return Library::none;
  if (plain == (extension == ".bin" ? "pytorch_model" : "model")) return Library::transformers;
  if (plain == "diffusion_pytorch_model") return Library::diffusers;
  return plain == "adapter_model" ? Library::peft : Library::none;
}

std::string WeightsName::base() const {
  const std::string first = stem.substr(0, stem.find('.'));
  std::string plain = first.ends_with("model") || first == "consolidated" ? first : stem;
  for (std::size_t at = plain.find_first_of("._-"); at != std::string::npos;) {
    const std::size_t next = plain.find_first_of("._-", at + 1);
    if (at > 0 && names_precision(plain.substr(at + 1, next - at - 1))) return plain.substr(0, at);
    at = next;
  }
  return plain;
}

std::string WeightsName::identity(const std::set<std::string>& stems) const {
  std::string name = base();
  // Any word after a dot is a variant, unless it is the rest of a number, as in "v1.5".
  const std::size_t dot = name.rfind('.');
  if (dot != std::string::npos && std::isdigit(static_cast<unsigned char>(name[dot + 1])) == 0 &&
      stems.contains(name.substr(0, dot)))
    name.resize(dot);
  if (const std::size_t word = name.find("pytorch_model"); word != std::string::npos) name.erase(word, 8);
  return name == "consolidated" ? "model" : name;
}

bool WeightsName::is_auxiliary() const {
  return formats()[format].name == "gguf" && matches_any({"*mmproj*", "*imatrix*"}, stem);
}

bool is_same_family(std::size_t format, std::size_t other) {
  const auto family = [](std::string_view name) { return name == "torch" ? "safetensors" : name; };
  return family(formats()[format].name) == family(formats()[other].name);
}

bool is_data_of(const std::string& path, const std::string& model) {
  return model.ends_with(".onnx") && path.size() > model.size() && path.starts_with(model) &&
         path.find('/', model.size()) == std::string::npos &&
         role_by_name(path).kind != FileRole::Kind::weights;
}

std::string index_name_for(const std::string& file) {
  const WeightsName name = WeightsName::of(file);
  if (name.library() == Library::none || !name.is_variant()) return cat(file, FolderLayout::index_suffix);
  const std::size_t dot = name.stem.find('.');
  return cat(name.stem.substr(0, dot), ".safetensors.index", name.stem.substr(dot), ".json");
}

std::string weights_stem(std::string_view name) {
  const std::string file = without_index_suffix(name);
  const std::size_t dot = file.rfind('.');
  const bool known = dot != std::string::npos && format_for_extension(file.substr(dot)) != nullptr;
  return known ? file.substr(0, dot) : file;
}

std::string safetensors_name(std::string_view path) {
  const std::size_t split = path.rfind('/') + 1;
  std::string stem = weights_stem(path.substr(split));
  // transformers looks for these weights under the shorter name.
  if (stem == "pytorch_model" ||
      (matches_any({"pytorch_model[.-]*"}, stem) && !path.ends_with(".safetensors")))
    stem.erase(0, stem.find('_') + 1);
  return cat(path.substr(0, split), stem, ".safetensors");
}

std::optional<std::string> stem_of_whole(std::string_view name) {
  const std::string stem = weights_stem(name);
  if (!matches_any({"?*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]"}, stem)) return {};
  if (stem.ends_with("-of-00001")) return {};
  return stem.substr(0, stem.size() - std::string_view("-00001-of-00002").size());
}

}  // namespace mstore
