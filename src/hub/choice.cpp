#include "hub/choice.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <vector>

#include "base/globs.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/layout.hpp"
#include "formats/folder/shard_index.hpp"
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

bool has_part(const std::string& path, const Globs& globs) {
  return std::ranges::any_of(std::filesystem::path(path),
                             [&](const std::filesystem::path& part) { return matches_any(globs, part); });
}

/// Whether it is named for an export to another runtime, or for a state of training.
bool holds_another_copy(const std::string& folder) {
  return has_part(folder, {"onnx", "openvino", "coreml", "metal", "tflite", "original", "checkpoint-*",
                           "last-checkpoint", "global_step*"});
}

/// The parts of one model may mix safetensors and PyTorch. Weights in any other format are a conversion.
std::string_view family_of(std::size_t rank) {
  const std::string_view format = formats()[rank / 2].name;
  return format == "torch" ? "safetensors" : format;
}

/// The same for the parts of a split file.
std::string set_of(const std::string& path) {
  return stem_of_whole(path).value_or(std::string(weights_stem(path)));
}

class Chooser {
 public:
  Chooser(const Listing& listing, const Globs& select, const std::string& origin, const ReadIndex& read_index)
      : files_(listing.files), selecting_(!select.empty()), origin_(origin), read_index_(read_index) {
    const GlobSet selected(select);
    for (const auto& [path, file] : files_) {
      if (has_part(path, {".git", ".cache", "._*"}) || (selecting_ && !selected.matches(path))) continue;
      const FileRole role = roles_[path] = role_by_name(path);
      if (role.kind == FileRole::Kind::weights) weights_[folder_of(path)][role.rank].push_back(path);
    }
  }

  std::set<std::string> run() {
    if (weights_.empty()) promote();
    if (!selecting_) drop_other_copies();
    for (const auto& [folder, ranked] : weights_) take_weights(ranked.begin()->second);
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
                            selecting_ ? " among the files selected" : "", all.empty() ? "" : "; it has ",
                            quote_some(left_out.empty() ? all : left_out)));
    }
    if (chosen_.size() > most_chosen_files) {
      throw UnsupportedError(
          cat(quote(origin_), " passes the limit of ", most_chosen_files, " files; choose some with select"));
    }
    if (!left_out.empty()) report_warning(cat("skipped in ", quote(origin_), ": ", quote_some(left_out)));
    return std::move(chosen_);
  }

 private:
  /// Paths by rank.
  using Ranked = std::map<std::size_t, Paths>;

  bool is_large(const std::string& path) const { return files_.at(path).size > largest_companion; }

  [[noreturn]] void refuse_rivals(const Paths& rivals) const {
    throw FormatError(cat(quote(origin_), " holds several sets of weights: ", quote_some(rivals),
                          "; choose one with select"));
  }

  /// With no sure weights, the import looks inside the possible ones. Of those that are large, one comes.
  void promote() {
    std::map<std::pair<std::ptrdiff_t, std::size_t>, Paths> by_depth_and_rank;
    for (const auto& [path, role] : roles_) {
      if (role.kind != FileRole::Kind::possible_weights) continue;
      has_possible_weights_ = true;
      if (is_large(path)) by_depth_and_rank[{std::ranges::count(path, '/'), role.rank}].push_back(path);
    }
    if (selecting_ || by_depth_and_rank.empty()) return;
    const auto& [key, paths] = *by_depth_and_rank.begin();
    for (const std::string& path : paths) weights_[folder_of(path)][key.second].push_back(path);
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
    // A diffusers pipeline has a folder for each part, and at its top the whole again for other tools.
    if (files_.contains("model_index.json"))
      drop_folders([](const auto& folder) { return folder.first.empty(); });

    std::size_t leading = weights_.begin()->second.begin()->first;
    if (!weights_.contains("")) {
      for (const auto& folder : weights_) leading = std::min(leading, folder.second.begin()->first);
    }
    drop_folders(
        [&](const auto& folder) { return family_of(folder.second.begin()->first) != family_of(leading); });
    if (family_of(leading) != "gguf" || weights_.size() == 1) return;
    // Each folder is one quantisation.
    Paths rivals;
    for (const auto& folder : weights_) rivals.push_back(folder.second.begin()->second.front());
    refuse_rivals(rivals);
  }

  /// The one that the others are variants of, as "model" is of "model.fp16" and "model_quantized".
  std::string plainest_set(const Paths& rivals) const {
    std::map<std::string, std::string> first_of_set;
    for (const std::string& path : rivals) first_of_set.try_emplace(set_of(path), path);
    std::string plainest = first_of_set.begin()->first;
    const auto is_variant = [&](const auto& set) {
      return set.first == plainest || (set.first.starts_with(plainest) &&
                                       std::string_view("._-").find(set.first[plainest.size()]) < 3);
    };
    if (std::ranges::all_of(first_of_set, is_variant)) return plainest;
    Paths firsts;
    for (const auto& set : first_of_set) firsts.push_back(set.second);
    refuse_rivals(firsts);
  }

  void take_weights(const Paths& rivals) {
    const std::string set = plainest_set(rivals);
    taken_sets_.insert(set);
    for (const std::string& path : rivals) {
      if (set_of(path) != set) continue;
      chosen_.insert(path);
      if (path.ends_with(FolderLayout::index_suffix)) take_shards(path);
      if (!path.ends_with(".onnx")) continue;
      onnx_folders_.insert(folder_of(path));
      for (auto data = files_.upper_bound(path); data != files_.end() && data->first.starts_with(path);
           ++data)
        chosen_.insert(data->first);
    }
  }

  void take_shards(const std::string& index) {
    const std::string text = read_index_(index);
    const ShardIndex parsed(text, cat(origin_, "/", index));
    for (const auto& [tensor, shard] : parsed.weight_map()) {
      const std::string path = folder_of(index) + shard;
      if (!files_.contains(path)) {
        throw FormatError(cat(quote(index), " names the shard ", quote(shard), ", which ", quote(origin_),
                              " lacks; choose other weights with select"));
      }
      chosen_.insert(path);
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
    if (selecting_) return true;
    // "best.pt" beside "best.safetensors" is the same weights again.
    if (role.kind == FileRole::Kind::possible_weights && taken_sets_.contains(set_of(path))) return false;
    if (!weights_.contains(folder_of(path)) && is_in_dropped_folder(path)) return false;
    // External data may have any name.
    return !is_large(path) || onnx_folders_.contains(folder_of(path));
  }

  const std::map<std::string, File>& files_;
  const bool selecting_;
  const std::string& origin_;
  const ReadIndex& read_index_;
  /// Of the selected files.
  std::map<std::string, FileRole> roles_;
  /// By folder, as "" or "unet/".
  std::map<std::string, Ranked> weights_;
  std::set<std::string> dropped_;
  std::set<std::string> onnx_folders_;
  std::set<std::string> taken_sets_;
  std::set<std::string> chosen_;
  bool has_possible_weights_ = false;
};

}  // namespace

std::set<std::string> choose_files(const Listing& listing, const Globs& select, const std::string& origin,
                                   const ReadIndex& read_index) {
  return Chooser(listing, select, origin, read_index).run();
}

}  // namespace mstore::hub
