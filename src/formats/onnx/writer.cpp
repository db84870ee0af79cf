#include <algorithm>
#include <filesystem>
#include <unordered_map>
#include <unordered_set>

#include "base/arithmetic.hpp"
#include "base/report.hpp"
#include "formats/foreign_source.hpp"
#include "formats/io/refusal.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/onnx/tensor_proto.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore::onnx {
namespace {

/// The most that protobuf parses.
constexpr std::uint64_t largest_message = INT32_MAX;
/// Shape inference reads small tensors, and only inline ones.
constexpr std::uint64_t smallest_external = 1024;
constexpr std::uint64_t external_alignment = 4096;

/// A graph with nothing but initializers.
std::string skeleton_for(std::span<const NamedTensor> tensors, const std::string& path) {
  Message graph;
  graph.add_bytes(graph_field::name, "weights");
  std::uint64_t newest_type = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::optional<std::uint64_t> type = data_type_of(tensor.dtype());
    if (!type) {
      throw UnsupportedError(cat("cannot write ", quote(path), ": ONNX cannot hold the ",
                                 info(tensor.dtype()).name, " tensor ", quote(name),
                                 "; export to .mstore instead"));
    }
    newest_type = std::max(newest_type, *type);
    Message proto;
    for (const std::int64_t length : tensor.shape())
      proto.add_number(tensor_field::dims, static_cast<std::uint64_t>(length));
    proto.add_number(tensor_field::data_type, *type);
    proto.add_bytes(tensor_field::name, name);
    add_external_location(proto, name);
    graph.add_message(graph_field::initializer, std::move(proto));
  }
  Message opset;
  opset.add_number(2, 19);
  Message model;
  // Runtimes refuse versions newer than their own, so ask for no more than the types need.
  model.add_number(model_field::ir_version, newest_type <= 20 ? 9 : newest_type <= 24 ? 12 : 14);
  model.add_message(model_field::graph, std::move(graph));
  model.add_message(model_field::opset_import, std::move(opset));
  return std::move(model.text);
}

std::string with_metadata(std::string_view skeleton, const Dict& metadata) {
  Message added;
  std::unordered_set<std::string> keys;
  const Dict strings = metadata_as_text("ONNX", metadata);
  for (const Member& member : strings.members) {
    added.add_entry(model_field::metadata_props, key_text(member.key), member.value.as<std::string>());
    keys.insert(key_text(member.key));
  }
  std::string kept;
  for_each_field(skeleton, [&](const Field& field) {
    if (field.tag != model_field::metadata_props || !keys.contains(read_entry(field.payload).first))
      kept += field.whole.read();
  });
  return kept + added.text;
}

class ModelFiller {
 public:
  ModelFiller(const std::string& path, std::span<const NamedTensor> tensors) : path_(path) {
    for (const NamedTensor& named : tensors) by_name_.emplace(named.name, &named.tensor);
  }

  /// With a `data_file`, large tensors go to `external` instead.
  Message fill(std::string_view skeleton, const std::string& data_file) {
    return rewrite_tensors(skeleton, [&](Stretch message, const TensorPlace& /*place*/) {
      TensorProto proto(message);
      if (!proto.external) return Message{message.copy()};
      const TensorView& tensor = tensor_for(proto);
      Message& out = proto.description;
      if (data_file.empty() || tensor.nbytes() < smallest_external) {
        out.add_tensor(tensor_field::raw_data, tensor);
      } else {
        add_external_location(out, data_file);
        out.add_entry(tensor_field::external_data, "offset", cat(external_bytes));
        out.add_entry(tensor_field::external_data, "length", cat(tensor.nbytes()));
        external.push_back(&tensor);
        external_bytes += round_up(tensor.nbytes(), external_alignment);
      }
      return std::move(out);
    });
  }

  std::unordered_set<std::string> used;
  std::vector<const TensorView*> external;
  std::uint64_t external_bytes = 0;

 private:
  const TensorView& tensor_for(TensorProto& proto) {
    const std::string& name = proto.external_data["location"];
    const auto found = by_name_.find(name);
    const std::optional<HeldAs> held = proto.held_as();
    const std::string needs =
        cat("cannot write ", quote(path_), ": its graph needs the tensor ", quote(name));
    if (found == by_name_.end() || !held)
      throw UnsupportedError(needs + ", which the model lacks; put it back, or export to another format");
    const TensorView& tensor = *found->second;
    const bool fits = tensor.dtype() == held->dtype && tensor.shape() == held->shape;
    if (!fits && (data_type_of(tensor.dtype()) != proto.data_type || tensor.shape() != proto.dims)) {
      throw UnsupportedError(cat(needs, " as ", info(held->dtype).name, shape_text(held->shape),
                                 ", and it is ", info(tensor.dtype()).name, shape_text(tensor.shape()),
                                 "; convert it back, or export to another format"));
    }
    used.insert(name);
    return tensor;
  }

  const std::string& path_;
  std::unordered_map<std::string, const TensorView*> by_name_;
};

void stream(const Message& message, OutputFile& out) {
  out.expect(message.size());
  std::size_t done = 0;
  for (const auto& [position, tensor] : message.tensors) {
    out.write(std::string_view(message.text).substr(done, position - done));
    out.write(tensor);
    done = position;
  }
  out.write(std::string_view(message.text).substr(done));
}

std::vector<std::string> write_filled(const std::string& path, std::string_view skeleton,
                                      std::span<const NamedTensor> tensors) {
  ModelFiller filler(path, tensors);
  Message model = filler.fill(skeleton, "");
  std::vector<std::string> unused;
  for (const NamedTensor& named : tensors) {
    if (!filler.used.contains(named.name)) unused.push_back(named.name);
  }
  warn_dropped("ONNX", "tensors that its graph does not name", unused);

  const std::string data_path = path + ".data";
  if (model.size() > largest_message)
    model = filler.fill(skeleton, std::filesystem::path(data_path).filename());
  if (model.size() > largest_message) {
    throw UnsupportedError(
        cat("cannot write ", quote(path),
            ": even with external data it passes ONNX's limit of 2 GiB; export to .mstore instead"));
  }
  OutputFile out(path);
  stream(model, out);
  std::vector<std::string> written = {path};
  if (!filler.external.empty()) {
    OutputFile data(written.emplace_back(data_path));
    data.expect(filler.external_bytes);
    for (const TensorView* tensor : filler.external) {
      data.pad_to(external_alignment);
      data.write(*tensor);
    }
    data.publish();
  }
  out.publish();
  return written;
}

}  // namespace

bool is_skeleton(std::string_view bytes) try {
  bool marked = false;
  bool placed = false;
  rewrite_tensors(bytes, [&](Stretch message, const TensorPlace& /*place*/) {
    const TensorProto proto(message);
    marked |= proto.external;
    placed |= proto.external_data.size() > 1;
    return Message();
  });
  return marked && !placed;
} catch (const std::runtime_error&) {
  return false;
}

std::vector<std::string> write_skeleton(const std::string& path, std::string_view skeleton,
                                        std::span<const NamedTensor> tensors, const Dict& metadata) {
  return naming_file(std::string(skeleton_name),
                     [&] { return write_filled(path, with_metadata(skeleton, metadata), tensors); });
}

std::vector<std::string> write(const Model& model, const std::string& path) {
  std::vector<std::string> files = model.file_names();
  std::vector<std::string> skeletons;
  for (const std::string& name : files) {
    if (cat("/", name).ends_with(cat("/", skeleton_name))) skeletons.push_back(name);
  }
  if (std::ranges::count(skeletons, skeleton_name) > 0) skeletons = {std::string(skeleton_name)};
  if (skeletons.size() > 1) {
    throw UnsupportedError(cat("cannot write ", quote(path), ": the model holds several ONNX graphs, ",
                               quote_some(skeletons), "; export to a folder instead"));
  }
  if (!skeletons.empty()) std::erase(files, skeletons[0]);
  warn_dropped("an ONNX file", "attached files (a folder can)", files);
  std::vector<NamedTensor> tensors = flatten_for("ONNX", tree_to_write(model));
  if (skeletons.empty()) {
    report_warning(
        "the model has no ONNX graph, so its tensors are written as the initializers of an empty one");
    return write_skeleton(path, skeleton_for(tensors, path), tensors, model.metadata());
  }

  // A graph from a subfolder knows its tensors without that prefix.
  const std::string prefix = skeletons[0].substr(0, skeletons[0].size() - skeleton_name.size());
  std::vector<NamedTensor> within;
  std::vector<std::string> outside;
  for (NamedTensor& named : tensors) {
    if (named.name.starts_with(prefix)) {
      within.push_back({named.name.substr(prefix.size()), std::move(named.tensor)});
    } else {
      outside.push_back(named.name);
    }
  }
  warn_dropped("ONNX", "tensors that its graph does not name", outside);
  return write_skeleton(path, model.file(skeletons[0]).view(), within, model.metadata());
}

}  // namespace mstore::onnx
