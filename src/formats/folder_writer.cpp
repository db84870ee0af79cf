#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "base/text.hpp"
#include "formats/folder.hpp"
#include "formats/folder_layout.hpp"
#include "formats/json.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/safetensors.hpp"
#include "formats/shard_index.hpp"
#include "model/names.hpp"
#include "os/file_system.hpp"

namespace mstore {
namespace {

class FolderWriter {
 public:
  FolderWriter(const Model& model, const std::string& root) : model_(model), root_(root) {}

  std::vector<std::string> run() {
    const Dict metadata = model_.metadata();
    FolderLayout layout = FolderLayout::from(metadata);
    Value tree = model_.tree();
    for (const std::string& name : model_.file_names()) files_.insert(name);
    try {
      made_ = os::make_directories(root_);
      // Deepest first, each taking its subtree away from its parent's.
      for (const auto& [prefix, weights] : std::views::reverse(layout.folders)) {
        if (prefix.empty()) continue;
        if (const std::optional<Value> subtree = take(tree, prefix))
          write_weights(prefix, weights.file, *subtree, weights.metadata);
      }
      const bool rest = tree.get_if<Dict>() == nullptr || !tree.as<Dict>().members.empty();
      if (rest || layout.folders.contains("")) write_weights("", layout.folders[""].file, tree, metadata);
      if (!layout.folders.contains(""))
        warn_dropped("a folder with no weights at its top", "metadata", other_keys(metadata));
      for (const std::string& name : files_) write_file(name, model_.file(name).view());
    } catch (...) {
      for (const std::string& path : written_) os::remove_quietly(path);
      for (const std::string& path : std::views::reverse(made_)) os::remove_quietly(path);
      throw;
    }
    std::ranges::sort(written_);
    return written_;
  }

 private:
  static std::vector<std::string> other_keys(const Dict& metadata) {
    std::vector<std::string> keys;
    for (const Member& member : metadata.members) keys.push_back(key_text(member.key));
    std::erase(keys, FolderLayout::metadata_key);
    return keys;
  }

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
    for (std::string& folder : os::make_directories(os::parent_of(path))) made_.push_back(std::move(folder));
    return written_.emplace_back(path);
  }

  void write_file(const std::string& name, std::string_view bytes) {
    OutputFile out(claim(name));
    out.write(bytes);
    out.publish();
  }

  /// An ONNX skeleton is of no use beside safetensors, so its tensors go back into it.
  bool write_onnx(const std::string& prefix, const std::string& file, const Value& tree,
                  const Dict& metadata) {
    const std::string name = cat(prefix, onnx::skeleton_name);
    if (!files_.contains(name)) return false;
    const Bytes skeleton = model_.file(name);
    if (!onnx::is_skeleton(skeleton.view())) return false;
    files_.erase(name);
    const std::vector<std::string> paths =
        onnx::write_skeleton(claim(cat(prefix, file.substr(0, file.rfind('.')), ".onnx")), skeleton.view(),
                             flatten_for("ONNX", tree), metadata);
    written_.insert(written_.end(), paths.begin() + 1, paths.end());
    return true;
  }

  void write_weights(const std::string& prefix, const std::string& file, const Value& tree,
                     const Dict& metadata) {
    if (write_onnx(prefix, file, tree, metadata)) return;
    const std::vector<NamedTensor> tensors = flatten_for("safetensors", tree);
    const std::string index_name = cat(prefix, file, FolderLayout::index_suffix);
    if (files_.erase(index_name) == 0 || tensors.empty())
      return safetensors::write_tensors(claim(prefix + file), tensors, metadata);

    const Bytes original = model_.file(index_name);
    ShardIndex index(original.view(), index_name);
    const std::unordered_map<std::string, std::string> shard_of(index.weight_map.begin(),
                                                                index.weight_map.end());
    const std::string last_shard = std::ranges::max(std::views::values(index.weight_map));
    std::map<std::string, std::vector<NamedTensor>> shards;
    Dict weight_map;
    std::uint64_t total_size = 0;
    for (const NamedTensor& named : tensors) {
      const std::string& shard = shard_of.contains(named.name) ? shard_of.at(named.name) : last_shard;
      shards[shard].push_back(named);
      weight_map.append(named.name, shard);
      total_size += named.tensor.nbytes();
    }
    for (const auto& [shard, part] : shards)
      safetensors::write_tensors(claim(prefix + shard), part, metadata);

    Value updated = index.document;
    updated.as<Dict>().set("weight_map", std::move(weight_map));
    Value* totals = updated.as<Dict>().find("metadata");
    if (totals != nullptr && totals->get_if<Dict>() != nullptr &&
        totals->as<Dict>().find("total_size") != nullptr) {
      totals->as<Dict>().set("total_size", total_size);
    }
    write_file(index_name,
               updated == index.document ? std::string(original.view()) : to_json(updated, 2) + "\n");
  }

  const Model& model_;
  const std::string& root_;
  std::set<std::string> files_;
  std::vector<std::string> written_;
  std::vector<std::string> made_;
};

}  // namespace

std::vector<std::string> write_folder(const Model& model, const std::string& root) {
  const std::optional<os::Status> status = os::status(root);
  if (status && (!status->is_directory() || !os::list_directory(root).empty())) {
    throw ConflictError(
        cat("cannot export to ", quote(root), ": it is not an empty folder; choose a new one"));
  }
  return FolderWriter(model, root).run();
}

}  // namespace mstore
