#include <algorithm>
#include <filesystem>
#include <set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/rank_shards.hpp"
#include "formats/folder/attached_file.hpp"
#include "formats/folder/folder.hpp"
#include "formats/folder/layout.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/folder/weight_choice.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/impostors.hpp"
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

/// Other programs use these names too, so one that is unrecognised counts only with pieces beside it.
bool is_checkpoint_metadata(const std::string& path) {
  return dcp::is_metadata_name(path) && os::status(path).value_or(os::Status()).is_regular() &&
         (dcp::recognise(InputFile(os::File::open(path)).bytes()) ||
          std::ranges::any_of(os::list_directory(os::parent_of(path)), dcp::is_part_name));
}

/// The subfolder that a subtree stands for, as "unet/", or else "".
std::string subfolder_for(const std::string& root, std::string subtree) {
  if (subtree.ends_with('/')) subtree.pop_back();
  std::error_code error;
  if (!is_safe_relative_path(subtree) || std::filesystem::is_symlink(cat(root, "/", subtree), error))
    return "";
  for (std::filesystem::recursive_directory_iterator at(cat(root, "/", subtree), error), end;
       !error && at != end; at.increment(error)) {
    if (role_by_name(at->path()).kind == FileRole::Kind::weights || is_checkpoint_metadata(at->path()))
      return subtree + "/";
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
    if (!any_weights_ && !any_checkpoint_) promote(top);
    if (!any_weights_ && any_checkpoint_) any_weights_ = promote_above_checkpoints(top);
    whole_.tree = read(top);
    if (layout_.folders.empty()) {
      if (!unfinished_.empty()) dcp::refuse_unfinished(path_of(unfinished_[0]));
      throw FormatError(cat(quote(root_), " holds no weights that mstore reads",
                            filter_.is_narrowed() ? " among the files selected" : "",
                            skipped_.empty() ? "" : "; it has ", quote_some(skipped_),
                            first_refusal_.empty() ? hint_of_whereabouts() : first_refusal_));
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
    report_unread_checkpoints();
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
    /// Of a torch.distributed.checkpoint. Its .metadata, or else its lowest rank's, comes first.
    std::vector<std::string> checkpoint_metadata;
    std::vector<std::string> checkpoint_parts;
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
      case FileRole::Kind::checkpoint_metadata:
        if (folder.checkpoint_metadata.empty() && !is_checkpoint_metadata(path_of(relative)))
          return attach(relative);
        any_checkpoint_ = true;
        return folder.checkpoint_metadata.push_back(relative);
      case FileRole::Kind::checkpoint_part: return folder.checkpoint_parts.push_back(relative);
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
    if (promote_own(folder, SIZE_MAX)) return;
    for (Folder& inner : folder.folders) promote(inner);
  }

  /// A run's "final.pt" is its model, and the checkpoints below are its past. What lies beside a checkpoint's
  /// own files, or comes once for each rank, is the rest of that checkpoint.
  bool promote_above_checkpoints(Folder& top) {
    return top.checkpoint_metadata.empty() && promote_own(top, 1);
  }

  bool promote_own(Folder& folder, std::size_t most) {
    for (auto& [rank, names] : folder.possible_weights) {
      const auto rest = std::ranges::stable_partition(
          names, [&](const std::string& name) { return !holds_named_tensors(name); });
      if (rest.empty()) continue;
      if (rest.size() > most) return false;
      folder.weights.assign(rest.begin(), rest.end());
      skipped_.insert(skipped_.end(), rest.begin(), rest.end());
      names.erase(rest.begin(), rest.end());
      return true;
    }
    return false;
  }

  /// Only their extensions mark weights, and some go by others, as "model_best.pth.tar" does. A trainer's may
  /// be in a store.
  std::string hint_of_whereabouts() const {
    for (const auto& [name, file] : attached_) {
      const InputFile input(os::File::open(path_of(name)));
      if (const std::optional<std::string> answer = pointer_to_version(input.bytes()))
        return cat("; as for ", quote(name), ", ", *answer);
      if (format_of(input.bytes()) != nullptr)
        return cat("; ", quote(name), " is a model with an unusual extension, so name the file itself");
    }
    return "";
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
    if (folder.weights.empty() && !folder.lost_weights.empty() && !is_optional)
      refuse_lost(folder.lost_weights[0]);
    const WeightChoice choice = choose_weights(view_, folder.prefix, folder.weights, others);
    if (!choice.rivals.empty()) refuse_rivals(root_, choice.rivals);
    Dict tree;
    try {
      if (!choice.model.empty()) tree = read_weights(folder.prefix, choice.model);
    } catch (const FormatError& error) {
      if (!is_optional) throw;
      report_warning(cat("skipped ", quote(choice.model[0]), ": ", error.what()));
    }
    if (!any_weights_ && !folder.checkpoint_metadata.empty()) {
      tree = read_checkpoint(folder);
    } else {
      keep_checkpoint(folder);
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
      if (subtree.members.empty()) continue;
      if (tree.find(inner.name) != nullptr) {
        throw UnsupportedError(cat("the subfolder ", quote(path_of(inner.prefix)),
                                   " has the name of a key in ",
                                   "the weights beside it; exclude it, or take it alone with subtree"));
      }
      tree.append(inner.name, std::move(subtree));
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

  Dict read_checkpoint(const Folder& folder) {
    const std::size_t opened = inputs_.files().size();
    Contents part = read_shard(inputs_.open(path_of(folder.checkpoint_metadata[0])), inputs_);
    if (part.format != "dcp")
      inputs_.files()[opened].fail("it is not a checkpoint's metadata; copy it again");
    for (std::size_t i = opened; i < inputs_.files().size(); ++i) {
      const std::string name = inputs_.files()[i].path().substr(root_.size() + 1);
      if (filter_.excludes(name)) refuse_left_out(name);
    }
    // Those that it does not use are left from an earlier save.
    for (const auto* names : {&folder.checkpoint_metadata, &folder.checkpoint_parts})
      skipped_.insert(skipped_.end(), names->begin(), names->end());
    return adopt(folder.prefix, std::string(FolderLayout::usual_file), part);
  }

  /// Beside other weights it is a state of training, which an export must give back as it was.
  void keep_checkpoint(const Folder& folder) {
    for (const auto* names : {&folder.checkpoint_metadata, &folder.checkpoint_parts}) {
      for (const std::string& name : *names) attach(name);
    }
    if (folder.checkpoint_parts.empty()) return;
    if (folder.checkpoint_metadata.empty()) {
      unfinished_.push_back(folder.checkpoint_parts[0]);
    } else {
      unread_checkpoints_.push_back(folder.checkpoint_metadata[0]);
    }
  }

  void report_unread_checkpoints() const {
    if (!unread_checkpoints_.empty()) {
      report_warning(cat(quote(root_),
                         " has other weights, so each torch.distributed.checkpoint is attached as ",
                         "files; for its tensors, name ", quote_some(unread_checkpoints_)));
    }
    if (!unfinished_.empty()) {
      report_warning(cat("attached as files, since their torch.distributed.checkpoint has no .metadata, in ",
                         quote(root_), ": ", quote_some(unfinished_)));
    }
  }

  Dict read_rank_shards(const std::string& prefix, const std::vector<std::string>& shards) {
    for (const std::string& name : os::list_directory(path_of(prefix))) {
      if (!dcp::RankShardName::of(name) || taken_.contains(prefix + name) ||
          WeightsName::of(name).parts != WeightsName::of(shards[0]).parts)
        continue;
      if (!status_of_target(path_of(prefix + name))) refuse_lost(prefix + name);
      refuse_left_out(prefix + name);
    }
    std::vector<std::string> paths;
    for (const std::string& shard : shards) paths.push_back(path_of(shard));
    const auto beside = [&](const char* name) {
      return taken_.contains(prefix + name) ? view_.read(prefix + name) : std::string();
    };
    Contents part = dcp::read_rank_shards(
        paths, {beside(dcp::Witnesses::config_name), beside(dcp::Witnesses::index_name)}, inputs_);
    return adopt(prefix, std::string(FolderLayout::usual_file), part);
  }

  [[noreturn]] void refuse_lost(const std::string& relative) const {
    throw NotFoundError(cat(quote(path_of(relative)),
                            " is a link to a file that is missing; download it again, or exclude it"));
  }

  [[noreturn]] void refuse_left_out(const std::string& relative) const {
    throw ArgumentError(cat(quote(path_of(relative)),
                            " is left out, and holds pieces of the checkpoint's tensors; ",
                            "take all its files, and choose among the tensors with subtree"));
  }

  /// Notes the weights of one folder, which an export writes as `file`.
  Dict adopt(const std::string& prefix, std::string file, Contents& part) {
    FolderLayout::Weights& weights = layout_.folders[prefix];
    weights.file = std::move(file);
    (prefix.empty() ? whole_.attachments.metadata : weights.metadata) = std::move(part.attachments.metadata);
    whole_.checksummed = part.checksummed && (whole_.checksummed || whole_.format.empty());
    if (whole_.format.empty()) whole_.format = part.format;
    return std::move(part.tree.as<Dict>());
  }

  /// `files` are the file or the index to open, then its shards.
  Dict read_weights(const std::string& prefix, const std::vector<std::string>& files) {
    const std::string& relative = files[0];
    if (files.size() > 1 && WeightsName::of(relative).is_rank_shard) return read_rank_shards(prefix, files);
    const std::string name = relative.substr(prefix.size());
    const InputFile& input = inputs_.open(path_of(relative));
    const std::size_t opened = inputs_.files().size();
    Contents part = read_foreign(input, inputs_);
    if (opened == inputs_.files().size() && WeightsName::of(name).parts > 1)
      report_warning(cat(quote(input.path()), " is named as one shard of several, and is read alone"));
    if (part.tree.get_if<Dict>() == nullptr)
      input.fail("weights in a folder must be a dict of tensors; name the file itself");

    std::string exported = export_name(name, part.format);
    for (auto& [file, bytes] : part.attachments.files) readers_files_[prefix + file] = std::move(bytes);
    if (WeightsName::of(name).is_index && format_of(input.bytes()) == nullptr)
      readers_files_[cat(prefix, exported, FolderLayout::index_suffix)] = export_index(input);
    Dict tree = adopt(prefix, std::move(exported), part);
    if (prefix.empty()) {
      take_graph(name, part);
    } else if (part.attachments.graph) {
      report_warning(cat("a model has one graph, so that of ", quote(input.path()), " is left out"));
    }
    return tree;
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
  /// The metadata of each checkpoint that is attached.
  std::vector<std::string> unread_checkpoints_;
  /// One file of each checkpoint that has no metadata.
  std::vector<std::string> unfinished_;
  bool any_weights_ = false;
  bool any_checkpoint_ = false;
  std::string first_refusal_;
};

}  // namespace

Contents read_folder(const std::string& root, const Globs& select, const ImportOptions& options,
                     Inputs& inputs) {
  return FolderReader(root, select, options, inputs).run();
}

}  // namespace mstore
