#include <algorithm>
#include <filesystem>
#include <set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/attached_file.hpp"
#include "formats/folder/folder.hpp"
#include "formats/folder/layout.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/folder/weight_choice.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "formats/registry.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

constexpr std::size_t deepest_folder = 32;
constexpr std::size_t most_files = 20000;
/// Attaching more than this of what may be weights is worth a warning.
constexpr std::uint64_t large_attachment = 64 << 20;

/// The name under which an export writes these weights. ONNX is known by its skeleton instead.
std::string export_name(std::string_view name, std::string_view format) {
  if (format != "gguf" || WeightsName::of(name).is_index) return safetensors_name(name);
  return cat(stem_of_whole(name).value_or(weights_stem(name)), ".gguf");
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

/// The subfolder that a subtree stands for, as "unet/", or else "".
std::string subfolder_for(const std::string& root, std::string subtree) {
  if (subtree.ends_with('/')) subtree.pop_back();
  std::error_code error;
  if (!is_safe_relative_path(subtree) || std::filesystem::is_symlink(cat(root, "/", subtree), error))
    return "";
  for (std::filesystem::recursive_directory_iterator at(cat(root, "/", subtree), error), end;
       !error && at != end; at.increment(error)) {
    if (role_by_name(at->path()).kind == FileRole::Kind::weights) return subtree + "/";
  }
  return "";
}

/// As `os::status`, with a link that leads round in a circle taken for one that leads nowhere.
std::optional<os::Status> status_of_target(const std::string& path) {
  std::error_code error;
  if (!std::filesystem::exists(path, error) && error == std::errc::too_many_symbolic_link_levels) return {};
  return os::status(path);
}

class FolderReader {
 public:
  FolderReader(const std::string& root, const Globs& select, const ImportOptions& options, Inputs& inputs)
      : root_(root),
        filter_(select, options.exclude, subfolder_for(root, options.subtree)),
        inputs_(inputs) {}

  Contents run() {
    Folder top = survey("", 0);
    filter_.require_exclusions_matched(root_);
    std::erase_if(main_folders_, [&](const std::string& prefix) { return is_side_folder(view_, prefix); });
    if (!any_weights_) promote(top);
    whole_.tree = read(top);
    if (layout_.folders.empty()) {
      throw FormatError(cat(quote(root_), " holds no weights that mstore reads",
                            filter_.is_narrowed() ? " among the files selected" : "",
                            skipped_.empty() ? "" : "; it has ", quote_some(skipped_), first_refusal_));
    }
    std::set<std::string> used;
    for (const InputFile& input : inputs_.files()) used.insert(input.path().substr(root_.size() + 1));
    for (const std::string& name : used) attached_.erase(name);
    for (std::vector<std::string>* names : {&skipped_, &large_})
      std::erase_if(*names, [&](const std::string& name) { return used.contains(name); });
    std::erase_if(skipped_, [&](const std::string& name) { return attached_.contains(name); });
    for (const auto& [name, file] : attached_) {
      if (!readers_files_.contains(name)) file.add_to(whole_, name);
    }
    for (auto& [name, bytes] : readers_files_) whole_.attachments.files[name] = std::move(bytes);
    std::set<std::string> folders;
    for (const auto& folder : layout_.folders) folders.insert(folder.first);
    filter_.report(root_, folders);
    if (!skipped_.empty()) report_warning(cat("skipped in ", quote(root_), ": ", quote_some(skipped_)));
    if (!large_.empty())
      report_warning(
          cat("attached as files, and not read as weights, in ", quote(root_), ": ", quote_some(large_)));
    layout_.record_in(whole_.attachments.metadata);
    return std::move(whole_);
  }

 private:
  /// Relative paths by rank.
  using Ranked = std::map<std::size_t, std::vector<std::string>>;

  struct Folder {
    std::string name;
    std::string prefix;
    std::vector<std::string> weights;
    /// Links that are named as weights, and lead nowhere.
    std::vector<std::string> lost_weights;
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
      const std::optional<os::Status> status = status_of_target(path_of(relative));
      std::error_code ignored;
      if (status && status->is_directory() && !std::filesystem::is_symlink(path_of(relative), ignored)) {
        if (filter_.enters(relative + "/"))
          folder.folders.emplace_back(survey(relative + "/", depth + 1)).name = name;
      } else if (!filter_.takes(relative)) {
        continue;
      } else if (status && status->is_regular()) {
        add_file(folder, relative);
      } else {
        skipped_.push_back(relative);
        if (!status && role_by_name(relative).kind == FileRole::Kind::weights)
          folder.lost_weights.push_back(relative);
      }
    }
    return folder;
  }

  void add_file(Folder& folder, const std::string& relative) {
    taken_.insert(relative);
    const FileRole role = role_of(path_of(relative));
    switch (role.kind) {
      case FileRole::Kind::other: return attach(relative);
      case FileRole::Kind::possible_weights: return folder.possible_weights[role.rank].push_back(relative);
      case FileRole::Kind::weights:
        any_weights_ = true;
        main_folders_.insert(folder.prefix);
        folder.weights.push_back(relative);
        [[fallthrough]];
      case FileRole::Kind::unreadable: skipped_.push_back(relative);
    }
  }

  /// With no sure weights anywhere, the topmost files that turn out to hold named tensors serve.
  void promote(Folder& folder) {
    for (auto& [rank, names] : folder.possible_weights) {
      const auto rest = std::ranges::stable_partition(
          names, [&](const std::string& name) { return !holds_named_tensors(name); });
      if (rest.empty()) continue;
      folder.weights.assign(rest.begin(), rest.end());
      skipped_.insert(skipped_.end(), rest.begin(), rest.end());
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
    const bool others = main_folders_.size() > main_folders_.count(folder.prefix);
    const bool is_optional = others && is_side_folder(view_, folder.prefix);
    if (folder.weights.empty() && !folder.lost_weights.empty() && !is_optional) {
      throw NotFoundError(cat(quote(path_of(folder.lost_weights[0])),
                              " is a link to a file that is missing; download it again, or exclude it"));
    }
    const WeightChoice choice = choose_weights(view_, folder.prefix, folder.weights, others);
    if (!choice.rivals.empty()) refuse_rivals(root_, choice.rivals);
    Dict tree;
    try {
      if (!choice.model.empty()) tree = read_weights(folder.prefix, choice.model[0]);
    } catch (const FormatError& error) {
      if (!is_optional) throw;
      report_warning(cat("skipped ", quote(choice.model[0]), ": ", error.what()));
    }
    for (const std::string& name : choice.kept) keep(name);
    for (const auto& [rank, names] : folder.possible_weights) {
      for (const std::string& name : names) {
        // "best.pt" beside "best.safetensors" is the same weights again.
        const std::string stem = weights_stem(name);
        if (!choice.model.empty() && stem == weights_stem(choice.model[0]) &&
            stem != folder.prefix + "model") {
          skipped_.push_back(name);
        } else {
          keep(name);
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

  /// Attaches further weights, with an ONNX file's data.
  void keep(const std::string& relative) {
    // The graph of the folder's model has that name.
    if (readers_files_.contains(relative)) return;
    attach(relative);
    if (attached_.at(relative).size() > large_attachment) large_.push_back(relative);
    for (auto data = taken_.upper_bound(relative); data != taken_.end() && data->starts_with(relative);
         ++data) {
      if (is_data_of(*data, relative)) attach(*data);
    }
  }

  Dict read_weights(const std::string& prefix, const std::string& relative) {
    const std::string name = relative.substr(prefix.size());
    const InputFile& input = inputs_.open(path_of(relative));
    const std::size_t opened = inputs_.files().size();
    Contents part = read_foreign(input, inputs_);
    if (opened == inputs_.files().size() && WeightsName::of(name).parts > 1)
      report_warning(cat(quote(input.path()), " is named as one shard of several, and is read alone"));
    if (part.tree.get_if<Dict>() == nullptr)
      input.fail("weights in a folder must be a dict of tensors; name the file itself");

    FolderLayout::Weights& weights = layout_.folders[prefix];
    weights.file = export_name(name, part.format);
    (prefix.empty() ? whole_.attachments.metadata : weights.metadata) = std::move(part.attachments.metadata);
    for (auto& [file, bytes] : part.attachments.files) readers_files_[prefix + file] = std::move(bytes);
    if (WeightsName::of(name).is_index && format_of(input.bytes()) == nullptr)
      readers_files_[cat(prefix, weights.file, FolderLayout::index_suffix)] = export_index(input);
    if (prefix.empty()) {
      take_graph(name, part);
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
  FileFilter filter_;
  std::set<std::string> taken_;
  const FolderView view_{
      filter_, taken_,
      [this](const std::string& name) { return status_of_target(path_of(name)).has_value(); },
      [this](const std::string& name) { return InputFile(os::File::open(path_of(name))).bytes().copy(); }};
  /// Those that hold sure weights, and are no side folders.
  std::set<std::string> main_folders_;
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

Contents read_folder(const std::string& root, const Globs& select, const ImportOptions& options,
                     Inputs& inputs) {
  return FolderReader(root, select, options, inputs).run();
}

}  // namespace mstore
