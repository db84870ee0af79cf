#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/folder.hpp"
#include "formats/folder/layout.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/foreign_source.hpp"
#include "formats/gguf/gguf.hpp"
#include "formats/io/checkpoint_names.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "model/source.hpp"
#include "os/context.hpp"

namespace mstore {
namespace {

class FolderWriter {
 public:
  FolderWriter(const Model& model, const std::string& root, FolderWeights weights)
      : model_(model), root_(root), weights_(weights) {}

  std::vector<std::string> run() {
    const Dict metadata = model_.metadata();
    FolderLayout layout = FolderLayout::from(metadata);
    Value tree = tree_to_write(model_);
    for (const std::string& name : model_.file_names()) files_.insert(name);
    try {
      made_ = file_system_.make_directories(root_);
      // Deepest first, each taking its subtree away from its parent's.
      for (const auto& [prefix, weights] : std::views::reverse(layout.folders)) {
        if (prefix.empty()) continue;
        if (const std::optional<Value> subtree = take(tree, prefix))
          write_weights(prefix, weights.file, *subtree, weights.metadata);
      }
      const bool rest = tree.get_if<Dict>() == nullptr || !tree.as<Dict>().members.empty();
      if (rest || layout.folders.contains("")) write_weights("", layout.folders[""].file, tree, metadata);
      if (!layout.folders.contains(""))
        warn_dropped("a folder with no weights at its top", "metadata", exported_keys(metadata));
      for (const std::string& name : files_) copy_file(name);
    } catch (...) {
      for (const std::string& path : written_) file_system_.remove_quietly(path);
      for (const std::string& path : std::views::reverse(made_)) file_system_.remove_quietly(path);
      throw;
    }
    std::ranges::sort(written_);
    return written_;
  }

 private:
  /// Removes the subtree at `prefix`, and any dict that this leaves empty.
  static std::optional<Value> take(Value& tree, const std::string& prefix) {
    auto* dict = tree.get_if<Dict>();
    const Key key = prefix.substr(0, prefix.find('/'));
    Value* child = dict != nullptr ? dict->find(key) : nullptr;
    if (child == nullptr || child->get_if<Dict>() == nullptr) return {};
    const std::string rest = prefix.substr(prefix.find('/') + 1);
    std::optional<Value> taken = rest.empty() ? std::exchange(*child, Dict()) : take(*child, rest);
    if (child->as<Dict>().members.empty())
      std::erase_if(dict->members, [&](const Member& member) { return member.key == key; });
    return taken;
  }

  /// Makes the file's folders, and notes it for cleaning up.
  std::string claim(const std::string& name) {
    const std::string path = cat(root_, "/", name);
    if (os::status(path))
      throw UnsupportedError(
          cat("cannot export to ", quote(root_), ": two files would be named ", quote(name)));
    for (std::string& folder : file_system_.make_directories(os::parent_of(path)))
      made_.push_back(std::move(folder));
    return written_.emplace_back(path);
  }

  void write_file(const std::string& name, std::string_view bytes) {
    OutputFile out(claim(name));
    out.write(bytes);
    out.publish();
  }

  /// A chunk at a time, since it may be a second model.
  void copy_file(const std::string& name) {
    const Source& source = *ModelAccess::source(model_);
    const StorageData data = source.data(source.description().find_file(name).storage());
    OutputFile out(claim(name));
    std::vector<std::byte> scratch(std::min(chunk_size, data.size));
    for (std::uint64_t i = 0; i < chunk_count(data.size); ++i) {
      out.write(text_of(data.view(i * chunk_size, std::span(scratch).first(chunk_length(data.size, i)))));
      report_progress({"exporting", out.size(), data.size});
    }
    out.publish();
  }

  /// An ONNX skeleton is of no use beside safetensors, so its tensors go back into it.
  bool write_onnx(const std::string& prefix, const std::string& file, const Value& tree,
                  const Dict& metadata) {
    const std::string name = cat(prefix, onnx::skeleton_name);
    if (!files_.contains(name)) return false;
    const Bytes skeleton = model_.file(name);
    // A graph with no tensors marks none.
    const bool no_tensors = tree.get_if<Dict>() != nullptr && tree.as<Dict>().members.empty();
    if (!(no_tensors ? onnx::recognise(skeleton.view()) : onnx::is_skeleton(skeleton.view()))) return false;
    files_.erase(name);
    const std::vector<std::string> paths =
        onnx::write_skeleton(claim(cat(prefix, weights_stem(file), ".onnx")), skeleton.view(),
                             flatten_for("ONNX", tree), metadata);
    written_.insert(written_.end(), paths.begin() + 1, paths.end());
    return true;
  }

  void write_weights(const std::string& prefix, const std::string& file, Value tree, Dict metadata) {
    restore_checkpoint_names(model_, prefix, tree, metadata);
    files_.erase(cat(prefix, checkpoint_recipe_name));
    const bool is_gguf = file.ends_with(".gguf");
    if (weights_ == FolderWeights::as_imported) {
      if (is_gguf) return gguf::write_tree(claim(prefix + file), tree, metadata);
      if (write_onnx(prefix, file, tree, metadata)) return;
    }
    const std::vector<NamedTensor> tensors = flatten_for("safetensors", tree);
    const std::string index_name = cat(prefix, file, FolderLayout::index_suffix);
    Dict marked = metadata;
    if (needs_format_mark(prefix, tensors) && marked.find("format") == nullptr) marked.append("format", "pt");
    if (files_.erase(index_name) > 0 && !tensors.empty()) return write_shards(prefix, file, tensors, marked);
    safetensors::write_tensors(claim(prefix + (is_gguf ? safetensors_name(file) : file)), tensors, marked);
  }

  /// transformers 4 and accelerate ask a safetensors file which framework's layout it has.
  bool needs_format_mark(const std::string& prefix, const std::vector<NamedTensor>& tensors) const {
    return (files_.contains(prefix + "config.json") || files_.contains(prefix + "adapter_config.json")) &&
           std::ranges::any_of(tensors, [](const NamedTensor& named) { return named.tensor.traits().torch; });
  }

  /// A tensor that the index does not know joins the last shard.
  void write_shards(const std::string& prefix, const std::string& file,
                    const std::vector<NamedTensor>& tensors, const Dict& metadata) {
    const std::string index_name = cat(prefix, file, FolderLayout::index_suffix);
    const Bytes original = model_.file(index_name);
    const ShardIndex index(original.view(), index_name);
    const std::unordered_map<std::string, std::string> shard_of(index.weight_map().begin(),
                                                                index.weight_map().end());
    const std::string last_shard = std::ranges::max(std::views::values(index.weight_map()));
    std::map<std::string, std::vector<NamedTensor>> shards;
    ShardIndex::WeightMap weight_map;
    std::uint64_t total_size = 0;
    for (const NamedTensor& named : tensors) {
      const std::string& shard = shard_of.contains(named.name) ? shard_of.at(named.name) : last_shard;
      shards[shard].push_back(named);
      weight_map.emplace_back(named.name, shard);
      total_size += named.tensor.nbytes();
    }
    const Dict strings = metadata_as_text("safetensors", metadata);
    for (const auto& [shard, part] : shards) safetensors::write_tensors(claim(prefix + shard), part, strings);
    write_file(prefix + index_name_for(file), index.with_shards(weight_map, total_size));
  }

  const Model& model_;
  const std::string& root_;
  const FolderWeights weights_;
  std::set<std::string> files_;
  std::vector<std::string> written_;
  os::FileSystem& file_system_ = Context::begin().file_system();
  std::vector<std::string> made_;
};

}  // namespace

std::vector<std::string> write_folder(const Model& model, const std::string& root, FolderWeights weights) {
  const std::optional<os::Status> status = os::status(root);
  if (status && (!status->is_directory() || !os::list_directory(root).empty())) {
    throw ConflictError(
        cat("cannot export to ", quote(root), ": it is not an empty folder; choose a new one"));
  }
  return FolderWriter(model, root, weights).run();
}

}  // namespace mstore
