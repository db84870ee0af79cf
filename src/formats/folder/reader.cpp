#include <algorithm>
#include <set>

#include "base/globs.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/attached_file.hpp"
#include "formats/folder/folder.hpp"
#include "formats/folder/layout.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "formats/registry.hpp"

namespace mstore {
namespace {

constexpr std::size_t deepest_folder = 32;
constexpr std::size_t most_files = 20000;
/// Attaching more than this of what may be weights is worth a warning.
constexpr std::uint64_t large_attachment = 64 << 20;

/// The name under which an export writes these weights. ONNX is known by its skeleton instead.
std::string export_name(std::string_view name, std::string_view format) {
  if (format != "gguf" || name.ends_with(FolderLayout::index_suffix)) return safetensors_name(name);
  return cat(stem_of_whole(name).value_or(std::string(weights_stem(name))), ".gguf");
}

/// The index of an export, whose shards are safetensors whatever these were.
Bytes export_index(const InputFile& input) {
  const ShardIndex index(input.bytes().read(), input.path());
  ShardIndex::WeightMap shards = index.weight_map();
  for (auto& [tensor, shard] : shards) {
    if (!shard.ends_with(".safetensors")) shard = safetensors_name(shard);
  }
  return Bytes(shards == index.weight_map() ? input.bytes().copy() : index.with_shards(shards));
}

class FolderReader {
 public:
  FolderReader(const std::string& root, const Globs& select, Inputs& inputs)
      : root_(root), select_(select), inputs_(inputs) {}

  Contents run() {
    Folder top = survey("", 0);
    if (!any_weights_) promote(top);
    whole_.tree = read(top);
    if (layout_.folders.empty()) {
      throw FormatError(cat(quote(root_), " holds no weights that mstore reads",
                            select_.empty() ? "" : " among the files selected",
                            skipped_.empty() ? "" : "; it has ", quote_some(skipped_), first_refusal_));
    }
    std::set<std::string> used;
    for (const InputFile& input : inputs_.files()) used.insert(input.path().substr(root_.size() + 1));
    for (const std::string& name : used) attached_.erase(name);
    for (std::vector<std::string>* names : {&skipped_, &large_})
      std::erase_if(*names, [&](const std::string& name) { return used.contains(name); });
    for (const auto& [name, file] : attached_) {
      if (!readers_files_.contains(name)) file.add_to(whole_, name);
    }
    for (auto& [name, bytes] : readers_files_) whole_.attachments.files[name] = std::move(bytes);
    if (!skipped_.empty()) report_warning(cat("skipped in ", quote(root_), ": ", quote_some(skipped_)));
    if (!large_.empty())
      report_warning(
          cat("attached as files, and not read as weights, in ", quote(root_), ": ", quote_some(large_)));
    layout_.record_in(whole_.attachments.metadata);
    return std::move(whole_);
  }

 private:
  /// File names by rank.
  using Ranked = std::map<std::size_t, std::vector<std::string>>;

  struct Folder {
    std::string name;
    std::string prefix;
    Ranked weights;
    Ranked possible_weights;
    std::vector<Folder> folders;
  };

  std::string path_of(const std::string& relative) const { return cat(root_, "/", relative); }

  Folder survey(const std::string& prefix, std::size_t depth) {
    if (depth > deepest_folder)
      throw UnsupportedError(
          cat(quote(root_), " is nested deeper than the limit of ", deepest_folder, " folders"));
    Folder folder{.prefix = prefix};
    for (const std::string& name : os::list_directory(path_of(prefix))) {
      // macOS leaves a "._" twin of each file on foreign disks.
      if (name == ".git" || name == ".cache" || name.starts_with("._")) continue;
      const std::string relative = prefix + name;
      const std::optional<os::Status> status = os::status(path_of(relative));
      std::error_code ignored;
      if (status && status->is_directory() && !std::filesystem::is_symlink(path_of(relative), ignored)) {
        folder.folders.emplace_back(survey(relative + "/", depth + 1)).name = name;
      } else if (!select_.empty() && !select_.matches(relative)) {
        continue;
      } else if (status && !status->is_regular()) {
        skipped_.push_back(relative);
      } else {
        add_file(folder, name);
      }
    }
    return folder;
  }

  void add_file(Folder& folder, const std::string& name) {
    const std::string relative = folder.prefix + name;
    const FileRole role = role_of(path_of(relative));
    switch (role.kind) {
      case FileRole::Kind::other: return attach(relative);
      case FileRole::Kind::possible_weights: return folder.possible_weights[role.rank].push_back(name);
      case FileRole::Kind::weights:
        any_weights_ = true;
        folder.weights[role.rank].push_back(name);
        [[fallthrough]];
      case FileRole::Kind::unreadable: skipped_.push_back(relative);
    }
  }

  /// With no sure weights anywhere, the topmost files that turn out to hold named tensors serve.
  void promote(Folder& folder) {
    for (auto& [rank, names] : folder.possible_weights) {
      const auto rest = std::ranges::stable_partition(
          names, [&](const std::string& name) { return !holds_named_tensors(folder.prefix + name); });
      if (rest.empty()) continue;
      folder.weights[rank].assign(rest.begin(), rest.end());
      names.erase(rest.begin(), rest.end());
      return;
    }
    for (Folder& inner : folder.folders) promote(inner);
  }

  bool holds_named_tensors(const std::string& relative) {
    std::string refusal = cat(quote(relative), " is not a dict of tensors, so name the file itself");
    try {
      Inputs trial(inputs_.reading());
      const Value tree = read_shard(trial.open(path_of(relative)), trial).tree;
      bool any = false;
      for_each_tensor(tree, [&](const TensorView& /*tensor*/) { any = true; });
      if (any && tree.get_if<Dict>() != nullptr) return true;
    } catch (const FormatError& error) {
      refusal = error.what();
    } catch (const UnsupportedError& error) {
      refusal = error.what();
    }
    if (first_refusal_.empty()) first_refusal_ = "; " + refusal;
    return false;
  }

  Dict read(const Folder& folder) {
    const std::vector<std::string>* best = folder.weights.empty() ? nullptr : &folder.weights.begin()->second;
    Dict tree = best != nullptr ? read_weights(folder.prefix, *best) : Dict();
    for (const auto& [rank, names] : folder.possible_weights) {
      for (const std::string& name : names) {
        const std::string relative = folder.prefix + name;
        // "best.pt" beside "best.safetensors" is the same weights again.
        if (best != nullptr && weights_stem(name) == weights_stem(best->front()) &&
            weights_stem(name) != "model") {
          skipped_.push_back(relative);
        } else if (attach(relative); attached_.at(relative).size() > large_attachment) {
          large_.push_back(relative);
        }
      }
    }
    for (const Folder& inner : folder.folders) {
      Dict subtree = read(inner);
      if (!subtree.members.empty()) tree.append(inner.name, std::move(subtree));
    }
    return tree;
  }

  void attach(const std::string& relative) {
    if (attached_.size() >= most_files) {
      throw UnsupportedError(
          cat(quote(root_), " passes the limit of ", most_files, " files; choose some with select"));
    }
    attached_.try_emplace(relative, path_of(relative), inputs_.reading(), attached_descriptors_);
  }

  /// Reads the first of a folder's `best` files, and refuses if that leaves others unread.
  Contents read_only_set(const std::string& prefix, const std::vector<std::string>& best,
                         const InputFile& input) {
    const std::size_t opened = inputs_.files().size();
    const auto refuse = [&](const std::string& more) {
      return FormatError(cat(quote(path_of(prefix)), " holds several sets of weights: ", quote_some(best),
                             "; choose one with select, or name its file", more));
    };
    Contents part;
    try {
      part = read_foreign(input, inputs_);
    } catch (const Error& error) {
      if (best.size() == 1 || stem_of_whole(best[0])) throw;
      throw refuse(cat("; also, ", error.what()));
    }
    if (opened == inputs_.files().size() && stem_of_whole(best[0])) {
      if (best.size() > 1) throw refuse("; if they are shards of one model, include their .index.json");
      report_warning(cat(quote(input.path()), " is named as one shard of several, and is read alone"));
    }
    // The parts of a split file are no rivals.
    std::set<std::string> rivals(best.begin() + 1, best.end());
    for (std::size_t i = opened; i < inputs_.files().size(); ++i)
      rivals.erase(inputs_.files()[i].path().substr(path_of(prefix).size()));
    if (!rivals.empty()) throw refuse("");
    return part;
  }

  Dict read_weights(const std::string& prefix, const std::vector<std::string>& best) {
    const InputFile& input = inputs_.open(path_of(prefix + best[0]));
    Contents part = read_only_set(prefix, best, input);
    if (part.tree.get_if<Dict>() == nullptr)
      input.fail("weights in a folder must be a dict of tensors; name the file itself");

    FolderLayout::Weights& weights = layout_.folders[prefix];
    weights.file = export_name(best[0], part.format);
    (prefix.empty() ? whole_.attachments.metadata : weights.metadata) = std::move(part.attachments.metadata);
    for (auto& [name, bytes] : part.attachments.files) readers_files_[prefix + name] = std::move(bytes);
    if (best[0].ends_with(FolderLayout::index_suffix) && format_of(input.bytes()) == nullptr)
      readers_files_[cat(prefix, weights.file, FolderLayout::index_suffix)] = export_index(input);
    if (prefix.empty()) {
      take_graph(best[0], part);
    } else if (part.attachments.graph) {
      report_warning(cat("a model has one graph, so that of ", quote(input.path()), " is left out"));
    }
    whole_.checksummed = part.checksummed && (whole_.checksummed || whole_.format.empty());
    if (whole_.format.empty()) whole_.format = part.format;
    return std::move(part.tree.as<Dict>());
  }

  /// The top folder's weights give the model its graph: their own, or the symbol file attached beside them.
  void take_graph(const std::string& weights, Contents& part) {
    whole_.attachments.graph = std::move(part.attachments.graph);
    const std::optional<std::string> symbol = mxnet::symbol_path_for(weights);
    if (symbol && !whole_.attachments.graph && attached_.erase(*symbol) > 0)
      mxnet::attach_symbol(path_of(weights), whole_);
  }

  const std::string& root_;
  GlobSet select_;
  Inputs& inputs_;
  Contents whole_;
  std::map<std::string, AttachedFile> attached_;
  std::size_t attached_descriptors_ = 0;
  /// What the formats' readers attach, which may be named like a file that they used.
  std::map<std::string, Bytes> readers_files_;
  FolderLayout layout_;
  std::vector<std::string> skipped_;
  std::vector<std::string> large_;
  bool any_weights_ = false;
  std::string first_refusal_;
};

}  // namespace

Contents read_folder(const std::string& root, const Globs& select, Inputs& inputs) {
  return FolderReader(root, select, inputs).run();
}

}  // namespace mstore
