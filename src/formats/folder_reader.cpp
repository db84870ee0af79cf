#include <algorithm>
#include <set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder.hpp"
#include "formats/folder_layout.hpp"
#include "formats/registry.hpp"

namespace mstore {
namespace {

constexpr std::size_t deepest_folder = 32;
constexpr std::size_t most_files = 20000;
/// The rank of weights that mstore cannot read. They are skipped, never attached.
constexpr std::size_t unreadable = 1000;

std::string_view without_index_suffix(std::string_view name) {
  if (name.ends_with(FolderLayout::index_suffix)) name.remove_suffix(FolderLayout::index_suffix.size());
  return name;
}

/// Lower is preferred; empty for a file that is not weights.
std::optional<std::size_t> rank_of(std::string_view name) {
  const std::string_view stem = without_index_suffix(name);
  // transformers' Trainer keeps these pickles beside the weights.
  for (const std::string_view helper :
       {"training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state"}) {
    if (name.starts_with(helper) && !name.ends_with(".safetensors")) return {};
  }
  if (name.starts_with("openvino_") && name.ends_with(".bin")) return unreadable;
  for (std::size_t i = 0; i < formats().size(); ++i) {
    for (const std::string_view extension : formats()[i].extensions) {
      if (stem.ends_with(extension)) return 2 * i + (stem == name ? 1 : 0);
    }
  }
  for (const std::string_view extension : {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data",
                                           ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".mstore"}) {
    if (stem.ends_with(extension)) return unreadable;
  }
  return {};
}

/// The name under which an export writes these weights, which is always as safetensors.
std::string export_name(std::string_view name) {
  const std::string_view file = without_index_suffix(name);
  const std::string_view stem = file.substr(0, file.rfind('.'));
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
    whole_.tree = read("", 0);
    if (layout_.folders.empty()) {
      throw FormatError(cat(quote(root_), " holds no weights that mstore reads",
                            select_.empty() ? "" : " among the files selected",
                            skipped_.empty() ? "" : "; it has ", quote_some(skipped_)));
    }
    for (const InputFile& input : inputs_.files()) {
      const std::string used = input.path().substr(root_.size() + 1);
      std::erase(skipped_, used);
      if (!used.ends_with(FolderLayout::index_suffix)) whole_.attachments.files.erase(used);
    }
    for (auto& [name, bytes] : readers_files_) whole_.attachments.files[name] = std::move(bytes);
    if (!skipped_.empty()) report_warning(cat("skipped in ", quote(root_), ": ", quote_some(skipped_)));
    layout_.record_in(whole_.attachments.metadata);
    return std::move(whole_);
  }

 private:
  std::string path_of(const std::string& relative) const { return cat(root_, "/", relative); }

  Dict read(const std::string& prefix, std::size_t depth) {
    if (depth > deepest_folder)
      throw UnsupportedError(
          cat(quote(root_), " is nested deeper than the limit of ", deepest_folder, " folders"));
    std::map<std::size_t, std::vector<std::string>> candidates;
    std::vector<std::string> folders;
    for (const std::string& name : os::list_directory(path_of(prefix))) {
      // macOS leaves a "._" twin of each file on foreign disks.
      if (name == ".git" || name == ".cache" || name.starts_with("._")) continue;
      const std::string relative = prefix + name;
      const std::optional<os::Status> status = os::status(path_of(relative));
      std::error_code ignored;
      if (status && status->is_directory() && !std::filesystem::is_symlink(path_of(relative), ignored)) {
        folders.push_back(name);
      } else if (!select_.empty() && !matches_any(select_, relative)) {
        continue;
      } else if (status && !status->is_regular()) {
        skipped_.push_back(relative);
      } else if (const std::optional<std::size_t> rank = rank_of(name)) {
        candidates[*rank].push_back(name);
        skipped_.push_back(relative);
      } else {
        attach(relative, relative);
      }
    }

    Dict tree;
    if (!candidates.empty() && candidates.begin()->first != unreadable)
      tree = read_weights(prefix, candidates.begin()->second);
    for (const std::string& name : folders) {
      Dict subtree = read(cat(prefix, name, "/"), depth + 1);
      if (!subtree.members.empty()) tree.append(name, std::move(subtree));
    }
    return tree;
  }

  void attach(const std::string& name, const std::string& relative) {
    if (whole_.attachments.files.size() >= most_files) {
      throw UnsupportedError(
          cat(quote(root_), " passes the limit of ", most_files, " files; choose some with select"));
    }
    whole_.attachments.files[name] = read_whole(path_of(relative));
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
    if (best[0] == cat(weights.file, FolderLayout::index_suffix)) attach(prefix + best[0], prefix + best[0]);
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
};

}  // namespace

Contents read_folder(const std::string& root, const Globs& select, Inputs& inputs) {
  return FolderReader(root, select, inputs).run();
}

}  // namespace mstore
