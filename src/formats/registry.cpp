#include "formats/registry.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/bigdl/format.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/rank_shards.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/gguf/gguf.hpp"
#include "formats/impostors.hpp"
#include "formats/io/refusal.hpp"
#include "formats/mxnet/format.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/torch.hpp"

namespace mstore {
namespace {

std::string what_it_is(const InputFile& input) {
  const Stretch bytes = input.bytes();
  if (dcp::is_part_name(input.path())) return std::string(dcp::lone_part_advice);
  if (const std::optional<std::string> answer = failed_download(bytes)) return *answer;
  if (const std::optional<std::string> answer = other_kind_of_file(bytes)) return *answer;
  std::vector<std::string> names = {"mstore"};
  for (const Format& format : formats()) names.emplace_back(format.name);
  return cat("it has ", bytes.size(), " bytes, starts with ", quote(bytes.head(24)),
             ", and is in none of the formats that mstore reads: ", join(names, ", "));
}

template <typename Suits>
const Format* first_format(const Suits& suits) {
  const auto found = std::ranges::find_if(formats(), suits);
  return found == formats().end() ? nullptr : &*found;
}

}  // namespace

std::span<const Format> formats() {
  static const auto& all = *new std::vector<Format>{
      {"safetensors", {".safetensors"}, safetensors::recognise, safetensors::read, safetensors::write},
      {.name = "torch",
       .extensions = {".bin", ".pt", ".pth", ".ckpt"},
       .recognise = torch::recognise,
       .read = torch::read,
       .habitual_extensions = true},
      {"gguf", {".gguf"}, gguf::recognise, gguf::read, gguf::write},
      {"onnx", {".onnx"}, onnx::recognise, onnx::read, onnx::write},
      {.name = "mxnet",
       .extensions = {".params"},
       .recognise = mxnet::recognise,
       .read = mxnet::read,
       .write = mxnet::write,
       .holds_graph = true,
       .takes_prefix = true,
       .habitual_extensions = true},
      // Not ".model", which in a folder is most often a tokeniser.
      {"bigdl", {".bigdl"}, bigdl::recognise, bigdl::read},
      {"npz", {".npz"}, npz::recognise, npz::read, npz::write},
      {"npy", {".npy"}, npy::recognise, npy::read, npy::write},
      {"dcp", {}, dcp::recognise, dcp::read},
  };
  return all;
}

const Format* format_named(std::string_view name) {
  return first_format([&](const Format& format) { return format.name == name; });
}

const Format* format_for_extension(std::string_view extension) {
  return first_format(
      [&](const Format& format) { return std::ranges::count(format.extensions, extension) > 0; });
}

const Format* format_of(Stretch bytes) {
  return first_format([&](const Format& format) { return format.recognise(bytes); });
}

Contents read_shard(const InputFile& input, Inputs& inputs) {
  const std::uint64_t start = dcp::pass_nameless_values(input);
  const Format* format = format_of(input.bytes().substr(start));
  if (format == nullptr) input.fail(what_it_is(input));
  Contents contents = naming_file(input.path(), [&] {
    return start > 0 ? safetensors::read_from(input, start) : format->read(input, inputs);
  });
  if (dcp::is_part_name(input.path()))
    report_warning(cat(quote(input.path()), " is read alone, and ", dcp::lone_part_advice));
  if (format->name == "safetensors") dcp::name_lone_shard(input.path(), contents);
  return contents;
}

Contents read_foreign(const InputFile& input, Inputs& inputs) {
  const bool is_index = looks_like_json(input.bytes()) && format_of(input.bytes()) == nullptr &&
                        !pointer_to_version(input.bytes());
  return is_index ? read_sharded(input, inputs) : read_shard(input, inputs);
}

}  // namespace mstore
