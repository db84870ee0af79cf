#include "hub/choice.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>
#include <vector>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/weight_choice.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/registry.hpp"
#include "mstore/error.hpp"

namespace mstore::hub {
namespace {

using Paths = std::vector<std::string>;

/// A larger file that is not among the weights is an optimiser's state, a video or a data set.
constexpr std::uint64_t largest_companion = 64 << 20;
constexpr std::size_t most_chosen_files = 20000;

std::string folder_of(const std::string& path) {
  return path.substr(0, path.rfind('/') + 1);
}

bool is_bookkeeping(const std::string& path) {
  return std::ranges::any_of(std::filesystem::path(path), [](const std::filesystem::path& part) {
    return matches_any({".git", ".cache", "._*"}, part);
  });
}

/// The subfolder that a subtree stands for, as "unet/", or else "".
std::string subfolder_in(const Listing& listing, const std::string& subtree) {
  std::string folder = subtree.ends_with('/') ? subtree : subtree + "/";
  const bool has_weights = std::ranges::any_of(listing.files, [&](const auto& file) {
    if (!file.first.starts_with(folder)) return false;
    const FileRole::Kind kind = role_by_name(file.first).kind;
    return kind == FileRole::Kind::weights || kind == FileRole::Kind::checkpoint_part;
  });
  return has_weights ? folder : "";
}

class Chooser {
 public:
  Chooser(const Listing& listing, const Globs& select, const ImportOptions& options,
          const std::string& origin, const ReadText& read_text)
      : files_(listing.files),
        filter_(select, options.exclude, subfolder_in(listing, options.subtree)),
        view_{filter_, taken_, [this](const std::string& path) { return files_.contains(path); }, read_text},
        origin_(origin) {
    for (const auto& [path, file] : files_) {
      if (is_bookkeeping(path) || !filter_.takes(path)) continue;
      taken_.insert(path);
      const FileRole role = roles_[path] = role_by_name(path);
      if (role.kind == FileRole::Kind::weights) weights_[folder_of(path)].push_back(path);
      if (role.kind == FileRole::Kind::checkpoint_part) checkpoints_.emplace(folder_of(path), path);
    }
    filter_.require_exclusions_matched(origin_);
  }

  Choice run() {
    if (weights_.empty() && !take_checkpoints()) promote();
    if (!filter_.selects()) drop_other_copies();
    for (const auto& [folder, paths] : weights_) take_weights(folder, paths);
    Paths left_out;
    for (const auto& [path, role] : roles_) {
      if (is_companion(path, role)) chosen_.insert(path);
      if (!chosen_.contains(path) && (role.kind != FileRole::Kind::other || is_large(path)))
        left_out.push_back(path);
    }
    if (weights_.empty() && !has_possible_weights_) {
      Paths all;
      for (const auto& file : files_) all.push_back(file.first);
      throw FormatError(cat(quote(origin_), " holds no weights that mstore reads",
                            filter_.is_narrowed() ? " among the files selected" : "",
                            all.empty() ? "" : "; it has ", quote_some(left_out.empty() ? all : left_out)));
    }
    if (chosen_.size() > most_chosen_files) {
      throw UnsupportedError(
          cat(quote(origin_), " passes the limit of ", most_chosen_files, " files; choose some with select"));
    }
    std::set<std::string> folders;
    for (const auto& folder : weights_) folders.insert(folder.first);
    filter_.report(origin_, folders);
    if (!left_out.empty()) report_warning(cat("skipped in ", quote(origin_), ": ", quote_some(left_out)));
    return {std::move(chosen_), std::move(models_)};
  }

 private:
  bool is_large(const std::string& path) const { return files_.at(path).size > largest_companion; }

  /// The best one among a folder's weights.
  static std::size_t format_in(const Paths& paths) {
    std::size_t best = SIZE_MAX;
    for (const std::string& path : paths) best = std::min(best, WeightsName::of(path).format);
    return best;
  }

  /// With no sure weights, those of torch.distributed.checkpoint serve. Of several, none comes unasked.
  bool take_checkpoints() {
    const bool has_model_on_top = std::ranges::any_of(roles_, [&](const auto& file) {
      return file.second.kind == FileRole::Kind::possible_weights && folder_of(file.first).empty() &&
             is_large(file.first);
    });
    if (checkpoints_.empty() || (has_model_on_top && !checkpoints_.contains(""))) return false;
    if (checkpoints_.size() > 1 && !filter_.selects()) {
      const auto rivals = std::views::values(checkpoints_);
      refuse_rivals(origin_, {rivals.begin(), rivals.end()});
    }
    for (const auto& [path, role] : roles_) {
      if (role.is_of_checkpoint()) chosen_.insert(path);
    }
    has_possible_weights_ = true;
    return true;
  }

  /// With no sure weights, the import looks inside the possible ones. Of those that are large, one comes.
  void promote() {
    std::map<std::pair<std::ptrdiff_t, std::size_t>, Paths> by_depth_and_rank;
    for (const auto& [path, role] : roles_) {
      if (role.kind != FileRole::Kind::possible_weights) continue;
      has_possible_weights_ = true;
      if (is_large(path)) by_depth_and_rank[{std::ranges::count(path, '/'), role.rank}].push_back(path);
    }
    if (filter_.selects() || by_depth_and_rank.empty()) return;
    for (const std::string& path : by_depth_and_rank.begin()->second)
      weights_[folder_of(path)].push_back(path);
    promoted_ = true;
  }

  template <typename IsCopy>
  void drop_folders(const IsCopy& is_copy) {
    if (std::ranges::all_of(weights_, is_copy)) return;
    std::erase_if(weights_, [&](const auto& folder) {
      return is_copy(folder) && (dropped_.insert(folder.first), true);
    });
  }

  void drop_other_copies() {
    if (weights_.empty()) return;
    drop_folders([](const auto& folder) { return holds_another_copy(folder.first); });
    drop_folders([&](const auto& folder) { return is_side_folder(view_, folder.first); });

    std::size_t leading = format_in(weights_.begin()->second);
    if (!weights_.contains("")) {
      for (const auto& folder : weights_) leading = std::min(leading, format_in(folder.second));
    }
    drop_folders([&](const auto& folder) { return !is_same_family(format_in(folder.second), leading); });
    if (formats()[leading].name != "gguf") return;
    // Each folder is one quantisation.
    Paths rivals;
    for (const auto& folder : weights_) {
      const auto model = std::ranges::find_if(
          folder.second, [](const std::string& path) { return !WeightsName::of(path).is_auxiliary(); });
      if (model != folder.second.end()) rivals.push_back(*model);
    }
    if (rivals.size() > 1) refuse_rivals(origin_, rivals);
  }

  void take_weights(const std::string& folder, const Paths& paths) {
    const bool others = std::ranges::any_of(weights_, [&](const auto& other) {
      return other.first != folder && !is_side_folder(view_, other.first);
    });
    const WeightChoice choice = choose_weights(view_, folder, paths, others);
    if (!choice.rivals.empty()) refuse_rivals(origin_, choice.rivals);
    for (const std::string& path : choice.model) {
      if (!files_.contains(path)) {
        throw FormatError(cat(quote(choice.model[0]), " names the shard ", quote(path), ", which ",
                              quote(origin_), " lacks; choose other weights with select"));
      }
      take(path);
    }
    if (!choice.model.empty()) {
      models_.push_back(choice.model[0]);
      taken_stems_.insert(weights_stem(choice.model[0]));
    }
    for (const std::string& path : choice.kept) {
      // A collection that nothing ranks can be of any size, as can files that may not be weights at all.
      if (filter_.selects() || !is_large(path) || (!promoted_ && !choice.model.empty())) take(path);
    }
  }

  void take(const std::string& path) {
    chosen_.insert(path);
    if (!path.ends_with(".onnx")) return;
    onnx_folders_.insert(folder_of(path));
    for (auto data = files_.upper_bound(path); data != files_.end() && data->first.starts_with(path);
         ++data) {
      if (is_data_of(data->first, path)) chosen_.insert(data->first);
    }
  }

  bool is_in_dropped_folder(const std::string& path) const {
    for (std::size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      if (dropped_.contains(path.substr(0, end + 1))) return true;
    }
    return !weights_.empty() && holds_another_copy(folder_of(path));
  }

  bool is_companion(const std::string& path, const FileRole& role) const {
    if (role.kind == FileRole::Kind::weights || role.kind == FileRole::Kind::unreadable) return false;
    // The data of an ONNX file goes with that file.
    const std::size_t onnx = path.rfind(".onnx");
    if (onnx != std::string::npos && files_.contains(path.substr(0, onnx) + ".onnx")) return false;
    if (filter_.selects()) return true;
    // A checkpoint comes whole or not at all.
    if (role.is_of_checkpoint() && checkpoints_.contains(folder_of(path))) return false;
    // "best.pt" beside "best.safetensors" is the same weights again.
    if (role.kind == FileRole::Kind::possible_weights && taken_stems_.contains(weights_stem(path)))
      return false;
    if (!weights_.contains(folder_of(path)) && is_in_dropped_folder(path)) return false;
    // External data may have any name.
    return !is_large(path) || onnx_folders_.contains(folder_of(path));
  }

  const std::map<std::string, File>& files_;
  FileFilter filter_;
  std::set<std::string> taken_;
  const FolderView view_;
  const std::string& origin_;
  /// Of the selected files.
  std::map<std::string, FileRole> roles_;
  /// By folder, as "" or "unet/".
  std::map<std::string, Paths> weights_;
  /// The first file of pieces, by folder.
  std::map<std::string, std::string> checkpoints_;
  std::set<std::string> dropped_;
  std::set<std::string> onnx_folders_;
  std::set<std::string> taken_stems_;
  std::set<std::string> chosen_;
  Paths models_;
  bool has_possible_weights_ = false;
  bool promoted_ = false;
};

}  // namespace

Choice choose_files(const Listing& listing, const Globs& select, const ImportOptions& options,
                    const std::string& origin, const ReadText& read_text) {
  return Chooser(listing, select, options, origin, read_text).run();
}

}  // namespace mstore::hub
