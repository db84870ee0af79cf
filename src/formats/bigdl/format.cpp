#include "formats/bigdl/format.hpp"

#include <filesystem>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/bigdl/layers.hpp"
#include "formats/bigdl/tensors.hpp"
#include "formats/bigdl/weight_file.hpp"

namespace mstore::bigdl {
namespace {

constexpr std::string_view java_magic{"\xac\xed\0\x05", 4};

Contents read_model(const InputFile& model, const InputFile* weights, Inputs& inputs) {
  Storages storages;
  Layer root = parse_module(model, storages);
  if (weights == nullptr && storages.empty() && lacks_data(root, storages))
    weights = &inputs.open(find_weight_file(model));
  if (weights != nullptr) read_weight_file(*weights, storages);

  Contents contents{"bigdl", collect_tensors(model, root, storages), {}};
  contents.attachments.metadata = {{"bigdl_version", root.version}, {"bigdl_class", root.type}};
  try {
    contents.attachments.graph = graph_of(root);
  } catch (const ArgumentError& error) {
    report_warning(cat(quote(model.path()), " is read without its graph: ", error.what()));
  }
  return contents;
}

}  // namespace

bool recognise(Stretch bytes) {
  return is_weight_file(bytes) || bytes.starts_with(java_magic) || is_module(bytes);
}

Contents read(const InputFile& input, Inputs& inputs) {
  if (input.bytes().starts_with(java_magic)) {
    input.fail(
        "it is a serialised Java object, which only running its code can read; if BigDL's save wrote it, "
        "load it there and use saveModule");
  }
  if (!is_weight_file(input.bytes())) return read_model(input, nullptr, inputs);
  for (const char* extension : {".bigdl", ".model"}) {
    const std::string model = std::filesystem::path(input.path()).replace_extension(extension);
    if (model != input.path() && os::status(model)) return read_model(inputs.open(model), &input, inputs);
  }
  input.fail(
      "it holds a BigDL model's weights without their names; open the model file that was saved with it");
}

}  // namespace mstore::bigdl
