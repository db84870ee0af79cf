#include <filesystem>
#include <unordered_map>
#include <unordered_set>

#include "formats/io/byte_cursor.hpp"
#include "formats/io/proto_reader.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/onnx/tensor_proto.hpp"
#include "mstore/limits.hpp"
#include "tree/names.hpp"

namespace mstore::onnx {
namespace {

/// The files of external data, which must lie in the model's folder.
class ExternalFiles {
 public:
  ExternalFiles(const InputFile& model, Inputs& inputs) : model_(model), inputs_(inputs) {}

  Buffer data_of(const TensorProto& tensor, std::uint64_t nbytes) {
    // ONNX Runtime takes a length of zero as none.
    const std::uint64_t given = number(tensor, "length").value_or(0);
    const std::uint64_t length = given != 0 ? given : nbytes;
    const auto location = tensor.external_data.find("location");
    const InputFile& file = open(location == tensor.external_data.end() ? "" : location->second, tensor.name);
    return file.buffer(
        file.slice(number(tensor, "offset").value_or(0), length, "the tensor " + quote(tensor.name)));
  }

 private:
  static std::optional<std::uint64_t> number(const TensorProto& tensor, const std::string& key) {
    const auto found = tensor.external_data.find(key);
    if (found == tensor.external_data.end()) return {};
    const std::string& text = found->second;
    const std::optional<std::uint64_t> value = parse_count(text);
    if (!value)
      throw Malformed("the tensor ", quote(tensor.name), " has the external ", key, " ", quote(text));
    return value;
  }

  /// The folder of a repository's blobs that the model's links lead through, if it is in a Hugging Face
  /// cache.
  std::filesystem::path hub_blobs() const {
    constexpr int most_links = 8;
    std::error_code failed;
    std::filesystem::path place = model_.path();
    for (int i = 0; i < most_links && !failed; ++i) {
      const std::filesystem::path folder = std::filesystem::canonical(place.parent_path(), failed);
      if (folder.filename() == "blobs" && folder.parent_path().filename().string().starts_with("models--"))
        return folder;
      place = folder / std::filesystem::read_symlink(place, failed);
    }
    return {};
  }

  /// In a Hugging Face cache the model and its data are both links: into their repository's blobs, and from
  /// there perhaps into the blobs that all repositories share.
  bool stays_inside(const std::string& path) const {
    std::error_code failed;
    const auto real = [&](const std::filesystem::path& name) {
      return std::filesystem::canonical(name, failed);
    };
    const std::filesystem::path target = real(path);
    if (target.empty()) return false;
    const std::string folder = (real(os::parent_of(model_.path())) / "").string();
    if (!folder.empty() && target.string().starts_with(folder)) return true;
    if (target.parent_path() == real(model_.path()).parent_path()) return true;
    const std::filesystem::path blobs = hub_blobs();
    return !blobs.empty() &&
           (target.parent_path() == blobs ||
            target.parent_path().parent_path() == blobs.parent_path().parent_path() / "blobs");
  }

  const InputFile& open(const std::string& location, const std::string& tensor) {
    const std::string name = std::filesystem::path(location).lexically_normal().string();
    if (const auto found = files_.find(name); found != files_.end()) return *found->second;
    const std::string where = cat("the data of ", quote(tensor), " is in ", quote(location));
    const std::string outside = where + ", which is not a file within the model's folder; copy it there";
    if (!is_safe_relative_path(name)) model_.fail(outside);
    const std::string path = cat(os::parent_of(model_.path()), "/", name);
    if (!os::status(path)) model_.fail(where + ", which is missing; download it into the same folder");
    if (!stays_inside(path)) model_.fail(outside);
    return *(files_[name] = &inputs_.open(path));
  }

  const InputFile& model_;
  Inputs& inputs_;
  std::unordered_map<std::string, const InputFile*> files_;
};

/// Sibling subgraphs may use one name for different tensors. The main graph's initializers keep theirs.
class TensorNames {
 public:
  void reserve(const std::string& name) { reserved_.insert(name); }

  std::string claim(const TensorProto& tensor, const TensorPlace& place) {
    std::string base = place.name.empty() ? tensor.name : place.name;
    if (base.empty() || !is_utf8(base)) base = "tensor";
    std::string name = base;
    const bool entitled = place.top && base == tensor.name;
    while ((reserved_.contains(name) && !(entitled && name == base)) || !taken_.insert(name).second)
      name = cat(base, "#", 1 + ++repeats_[base]);
    // Many tensors may take their names from one node.
    if ((bytes_ += name.size()) > most_bytes)
      throw Unholdable("its tensors' names pass the limit of ", most_bytes, " bytes");
    return name;
  }

 private:
  static constexpr std::uint64_t most_bytes = limits::text_bytes / 4;

  std::uint64_t bytes_ = 0;
  std::unordered_set<std::string> reserved_;
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, std::size_t> repeats_;
};

}  // namespace

bool recognise(Stretch bytes) {
  // There is no magic: look for an IR version, then only a model's own fields until its graph.
  constexpr std::uint32_t model_version = 5;
  using Wire = ProtoReader::Wire;
  ProtoReader reader(bytes);
  try {
    if (!reader.next() || reader.tag() != model_field::ir_version) return false;
    if (reader.wire_type() != Wire::varint || reader.varint() > 127) return false;
    while (reader.next()) {
      const std::uint32_t tag = reader.tag();
      if (reader.wire_type() != (tag == model_version ? Wire::varint : Wire::length_delimited)) return false;
      if (tag == model_field::graph) return true;
      if (tag > model_field::opset_import && tag != model_field::metadata_props) return false;
      reader.skip();
    }
  } catch (const protozero::exception&) {
    return false;
  }
  return false;
}

Contents read(const InputFile& input, Inputs& inputs) {
  if (input.bytes().size() > UINT32_MAX)
    throw Unholdable("it passes the limit of 4 GiB on an ONNX file; save it with external data");
  Contents contents{"onnx", Dict(), {}};
  TensorNames names;
  std::unordered_set<std::string> keys;
  for_each_field(input.bytes(), [&](const Field& field) {
    if (field.tag == model_field::metadata_props) {
      auto [key, value] = read_entry(field.payload);
      if (is_utf8(key) && is_utf8(value) && keys.insert(key).second)
        contents.attachments.metadata.append(std::move(key), std::move(value));
    } else if (field.tag == model_field::graph) {
      for_each_field(field.payload, [&](const Field& inner) {
        if (inner.tag == graph_field::initializer) names.reserve(TensorProto(inner.payload).name);
      });
    }
  });

  ExternalFiles external(input, inputs);
  Message skeleton = rewrite_tensors(input.bytes(), [&](Stretch message, const TensorPlace& place) {
    TensorProto tensor(message);
    const std::optional<HeldAs> held = tensor.held_as();
    if (!held && tensor.external) {
      throw Unholdable("the external tensor ", quote(tensor.name), " has the ONNX type ", tensor.data_type,
                       ", which mstore does not know; save the model without external data");
    }
    if (!held) return Message{message.copy()};
    const Buffer data = tensor.external   ? external.data_of(tensor, held->nbytes)
                        : tensor.raw_data ? input.buffer(*tensor.raw_data)
                                          : buffer_holding(tensor.decode_numbers());
    if (contents.tree.as<Dict>().members.size() == limits::tensors)
      throw Unholdable("it passes the limit of ", limits::tensors, " tensors");
    const std::string name = names.claim(tensor, place);
    if (data.size != held->nbytes)
      throw Malformed("the tensor ", quote(name), " has ", data.size, " bytes, and its shape takes ",
                      held->nbytes);
    contents.tree.as<Dict>().append(name, TensorView(data, 0, held->dtype, held->shape));
    add_external_location(tensor.description, name);
    return std::move(tensor.description);
  });
  contents.attachments.files[std::string(skeleton_name)] = Bytes(std::move(skeleton.text));
  return contents;
}

}  // namespace mstore::onnx
