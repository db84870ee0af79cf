#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "formats/folder/file_filter.hpp"

// Which of one folder's weight files are the model. It goes by names, so that it serves the hub too.
namespace mstore {

/// A folder's or a repository's files, by their relative paths.
struct FolderView {
  const FileFilter& filter;
  /// Those that the filter takes.
  const std::set<std::string>& taken;
  /// Whether there is such a file, taken or not.
  std::function<bool(const std::string& path)> exists;
  /// Only for shard indexes and config.json.
  std::function<std::string(const std::string& path)> read;
};

struct WeightChoice {
  /// The file or the index to open, then its shards or parts. Empty if the folder gives no weights.
  std::vector<std::string> model;
  /// Further weights, such as a value head, to be attached as files.
  std::vector<std::string> kept;
  /// The same weights in other formats, precisions or shardings.
  std::vector<std::string> skipped;
  /// One file of each set, if nothing says which is the model. The caller refuses.
  std::vector<std::string> rivals;
};

/// `paths` are the weight files and indexes in `folder`, which is "" or as "unet/". `others` says that other
/// folders hold weights that this one is not needed for.
WeightChoice choose_weights(const FolderView& view, const std::string& folder,
                            const std::vector<std::string>& paths, bool others);

[[noreturn]] void refuse_rivals(const std::string& origin, const std::vector<std::string>& rivals);

/// Whether it is named for an export to another runtime, or for a state of training.
bool holds_another_copy(const std::string& folder);

/// As `holds_another_copy`, or the top of a diffusers pipeline, where the whole lies again for other tools.
bool is_side_folder(const FolderView& view, const std::string& folder);

}  // namespace mstore
