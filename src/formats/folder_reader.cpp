#include <algorithm>
#include <set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder.hpp"
#include "formats/folder_layout.hpp"
#include "formats/registry.hpp"
#include "formats/weight_files.hpp"
#include "model/names.hpp"

namespace mstore {
namespace {

constexpr std::size_t deepest_folder = 32;
constexpr std::size_t most_files = 20000;
/// Attaching more than this of what may be weights is worth a warning.
constexpr std::uint64_t large_attachment = 64 << 20;

/// The name under which an export writes these weights, which is always as safetensors.
std::string export_name(std::string_view name) {
  const std::string_view stem = weights_stem(name);
  return stem == "pytorch_model" ? std::string(FolderLayout::usual_file) : cat(stem, ".safetensors");
}

Bytes read_whole(const std::string& path) {
  const os::File file = os::File::open(path);
  const std::uint64_t size = file.status().size;
  if (size > (1 << 20)) {
    const auto mapping = os::Mapping::of(file, size, os::Access::read_only);
    return {text_of(mapping->bytes()), mapping};
  }
  std::string bytes(size, '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  return Bytes(std::move(bytes));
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
    for (const InputFile& input : inputs_.files()) {
      const std::string used = input.path().substr(root_.size() + 1);
      std::erase(skipped_, used);
      std::erase(large_, used);
      if (!used.ends_with(FolderLayout::index_suffix)) whole_.attachments.files.erase(used);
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
      } else if (!select_.empty() && !matches_any(select_, relative)) {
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
      Inputs trial;
      const Value tree = read_shard(trial.open(path_of(relative)), trial).tree;
      bool any = false;
      for_each_leaf(
          tree, [&](const std::string&, const Value& leaf) { any |= leaf.get_if<TensorView>() != nullptr; });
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
        } else if (attach(relative); whole_.attachments.files[relative].view().size() > large_attachment) {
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
    if (whole_.attachments.files.size() >= most_files) {
      throw UnsupportedError(
          cat(quote(root_), " passes the limit of ", most_files, " files; choose some with select"));
    }
    whole_.attachments.files[relative] = read_whole(path_of(relative));
  }

  Dict read_weights(const std::string& prefix, const std::vector<std::string>& best) {
    const InputFile& input = inputs_.open(path_of(prefix + best[0]));
    const std::size_t opened = inputs_.files().size();
    std::vector<std::string> rivals(best.begin() + 1, best.end());
    Contents part;
    try {
      part = read_foreign(input, inputs_);
    } catch (const Error&) {
      if (rivals.empty()) throw;
    }
    // The parts of a split file are no rivals.
    for (std::size_t i = opened; i < inputs_.files().size(); ++i) {
      std::erase(rivals, inputs_.files()[i].path().substr(path_of(prefix).size()));
    }
    if (!rivals.empty() || part.format.empty()) {
      throw FormatError(cat(quote(path_of(prefix)), " holds several sets of weights: ", quote_some(best),
                            "; choose one with select, or name its file"));
    }
    if (part.tree.get_if<Dict>() == nullptr)
      input.fail("weights in a folder must be a dict of tensors; name the file itself");

    FolderLayout::Weights& weights = layout_.folders[prefix];
    weights.file = export_name(best[0]);
    (prefix.empty() ? whole_.attachments.metadata : weights.metadata) = std::move(part.attachments.metadata);
    for (auto& [name, bytes] : part.attachments.files) readers_files_[prefix + name] = std::move(bytes);
    if (best[0] == cat(weights.file, FolderLayout::index_suffix)) attach(prefix + best[0]);
    if (whole_.format.empty()) whole_.format = part.format;
    return std::move(part.tree.as<Dict>());
  }

  const std::string& root_;
  const Globs& select_;
  Inputs& inputs_;
  Contents whole_;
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
