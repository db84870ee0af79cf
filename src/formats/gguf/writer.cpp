#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "base/report.hpp"
#include "formats/folder/layout.hpp"
#include "formats/foreign_source.hpp"
#include "formats/gguf/blocks.hpp"
#include "formats/gguf/gguf.hpp"
#include "formats/gguf/metadata.hpp"
#include "formats/gguf/tensor_types.hpp"
#include "formats/io/json.hpp"
#include "formats/io/output.hpp"
#include "tree/names.hpp"

namespace mstore::gguf {
namespace {

constexpr std::size_t ggml_rank = 4;
constexpr std::size_t ggml_name_bytes = 63;

class FileWriter {
 public:
  explicit FileWriter(const std::string& path) : path_(path) {}

  void write(Value tree, const Dict& metadata) {
    unwrap_blocks(tree, "");
    const std::vector<NamedTensor> tensors = flatten_for("GGUF", tree);
    const std::uint32_t alignment = alignment_in(metadata).value_or(0);
    if (alignment == 0) refuse(cat("its ", alignment_key, " is not a power of two; correct that metadata"));

    std::string header(magic);
    append_number<std::uint32_t>(header, 3);
    append_number<std::uint64_t>(header, tensors.size());
    append_metadata(header, metadata);
    std::uint64_t total = 0;
    std::vector<std::string> past_ggml;
    for (const NamedTensor& named : tensors) {
      append_record(header, named);
      append_number(header, total);
      add_saturating(total, round_up(named.tensor.nbytes(), alignment));
      if (named.name.size() > ggml_name_bytes || named.tensor.rank() > ggml_rank)
        past_ggml.push_back(named.name);
    }
    if (!past_ggml.empty()) {
      report_warning(cat("llama.cpp will refuse tensors with over ", ggml_rank, " dimensions or names over ",
                         ggml_name_bytes, " bytes: ", quote_some(past_ggml)));
    }

    OutputFile out(path_);
    out.write(header);
    out.pad_to(alignment);
    out.expect(total);
    for (const NamedTensor& named : tensors) {
      out.write(named.tensor);
      out.pad_to(alignment);
    }
    out.publish();
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const {
    throw UnsupportedError(cat("cannot write ", quote(path_), ": ", cause));
  }

  /// Replaces each quantised composite by its bytes, and notes their type.
  void unwrap_blocks(Value& tree, const std::string& prefix) {
    if (tree.get_if<Dict>() == nullptr) return;
    for (Member& member : tree.as<Dict>().members) {
      const std::string name = prefix + key_text(member.key);
      const auto* composite = member.value.get_if<Composite>();
      if (composite != nullptr && composite->kind == opaque_kind) {
        member.value = unwrap_opaque(name, member.value);
        continue;
      }
      if (composite == nullptr || composite->kind != quantized_kind) {
        unwrap_blocks(member.value, name + "/");
        continue;
      }
      const TensorType* type = block_type_of(*composite);
      const Value* part = composite->parts.find("blocks");
      const TensorView* blocks = part != nullptr ? part->get_if<TensorView>() : nullptr;
      if (type == nullptr || blocks == nullptr || blocks->dtype() != DType::uint8 || blocks->rank() == 0 ||
          blocks->shape().back() % type->block_bytes != 0)
        refuse(cat(quote(name), " needs a known type, and uint8 blocks whose rows are whole blocks of it"));
      block_types_[name] = type;
      member.value = TensorView(*blocks);
    }
  }

  TensorView unwrap_opaque(const std::string& name, const Value& value) {
    const Value attrs = value.as<Composite>().attrs;
    if (attrs.as<Dict>().find("big_endian") != nullptr)
      refuse(cat(quote(name), " is big-endian, in a type with no agreed layout; export to .mstore instead"));
    try {
      auto& [code, shape] = opaque_[name];
      code = static_cast<std::uint32_t>(attrs["type"].as<std::int64_t>());
      for (const Value& length : attrs["shape"].as<List>().items) shape.push_back(length.as<std::int64_t>());
      return Value(value.as<Composite>().parts)["bytes"].as<TensorView>();
    } catch (const Error&) {
      refuse(cat(quote(name), " needs its bytes, the number of its type, and its shape"));
    }
  }

  /// ggml's code, and the shape in values.
  std::pair<std::uint32_t, Dims> type_and_shape(const NamedTensor& named) const {
    const auto& [name, tensor] = named;
    if (const auto found = opaque_.find(name); found != opaque_.end()) return found->second;
    Dims shape = tensor.shape();
    const auto* type = std::ranges::find(tensor_types, std::optional(tensor.dtype()), &TensorType::dtype);
    if (const auto found = block_types_.find(name); found != block_types_.end()) {
      type = found->second;
      shape.back() = shape.back() / type->block_bytes * type->block_elements;
    } else if (type == tensor_types.end()) {
      refuse(cat("GGUF cannot hold the ", info(tensor.dtype()).name, " tensor ", quote(name),
                 "; export to .mstore instead"));
    }
    return {type->code, std::move(shape)};
  }

  void append_record(std::string& header, const NamedTensor& named) const {
    const auto [code, shape] = type_and_shape(named);
    append_string(header, named.name);
    append_number(header, static_cast<std::uint32_t>(shape.size()));
    for (const std::int64_t length : std::views::reverse(shape)) append_number(header, length);
    append_number(header, code);
  }

  void append_metadata(std::string& header, const Dict& metadata) const {
    const Value* given = metadata.find(std::string(types_key));
    std::unordered_map<std::string, const Value*> types;
    if (given != nullptr && given->get_if<Dict>() != nullptr) {
      for (const Member& member : given->as<Dict>().members) types[key_text(member.key)] = &member.value;
    }
    std::string entries;
    std::uint64_t count = 0;
    std::vector<std::string> converted;
    std::vector<std::string> split_keys;
    for (const Member& member : metadata.members) {
      const std::string key = key_text(member.key);
      if (is_split_key(key)) split_keys.push_back(key);
      if (key == types_key || key == FolderLayout::metadata_key || is_split_key(key)) continue;
      std::optional<std::string> encoded = key == alignment_key
                                               ? encode_value(alignment_in(metadata).value_or(0), nullptr)
                                               : encode_value(member.value, types[key]);
      if (!encoded) {
        converted.push_back(key);
        encoded = encode_value(to_json(member.value), nullptr);
      }
      append_string(entries, key);
      entries += encoded.value_or("");
      ++count;
    }
    warn_dropped("a single GGUF file", "the metadata of a split one", split_keys);
    if (!converted.empty())
      report_warning(
          cat("GGUF has no type for some metadata; written as JSON text: ", quote_some(converted)));
    append_number(header, count);
    header += entries;
  }

  const std::string& path_;
  std::unordered_map<std::string, const TensorType*> block_types_;
  std::unordered_map<std::string, std::pair<std::uint32_t, Dims>> opaque_;
};

}  // namespace

void write_tree(const std::string& path, Value tree, const Dict& metadata) {
  FileWriter(path).write(std::move(tree), metadata);
}

std::vector<std::string> write(const Model& model, const std::string& path) {
  warn_dropped("a GGUF file", "attached files (a folder can)", model.file_names());
  write_tree(path, tree_to_write(model), model.metadata());
  return {path};
}

}  // namespace mstore::gguf
