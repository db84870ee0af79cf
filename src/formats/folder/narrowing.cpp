#include "formats/folder/narrowing.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/layout.hpp"
#include "formats/onnx/onnx.hpp"
#include "tree/edit.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// The deepest folder with weights that `path` lies in, or else the top.
std::string owning_folder(const FolderLayout& layout, const std::string& path) {
  for (std::size_t end = path.rfind('/'); end != std::string::npos && end > 0;
       end = path.rfind('/', end - 1)) {
    if (layout.folders.contains(path.substr(0, end + 1))) return path.substr(0, end + 1);
  }
  return "";
}

}  // namespace

std::map<std::string, std::string> narrow_folder(const std::string& subtree, Dict& metadata,
                                                 const std::vector<std::string>& files) {
  std::map<std::string, std::string> kept;
  if (subtree.empty()) {
    for (const std::string& name : files) kept[name] = name;
    return kept;
  }
  FolderLayout layout = FolderLayout::from(metadata);
  const auto first_within = layout.folders.lower_bound(subtree + "/");
  const bool is_folder =
      first_within != layout.folders.end() && first_within->first.starts_with(subtree + "/");
  const std::string top = is_folder ? subtree + "/" : owning_folder(layout, subtree);

  FolderLayout narrowed;
  for (const auto& [prefix, weights] : layout.folders) {
    if (is_folder ? prefix.starts_with(top) : prefix == top)
      narrowed.folders[prefix.substr(top.size())] = weights;
  }
  for (const std::string& name : files) {
    if (name.starts_with(top) && (is_folder || owning_folder(layout, name) == top))
      kept[name.substr(top.size())] = name;
  }
  if (!is_folder && narrowed.folders.contains("")) {
    // These two go by the former names.
    kept.erase(cat(narrowed.folders[""].file, FolderLayout::index_suffix));
    if (kept.erase(std::string(onnx::skeleton_name)) > 0)
      report_warning(
          cat("the ONNX graph goes by the whole model's names, so it is left out of ", quote(subtree)));
  }

  // The model's metadata is that of the top folder's weights, but for where it came from.
  const bool describes_others = !top.empty() && layout.folders.contains("");
  std::erase_if(metadata.members, [&](const Member& member) {
    const std::string key = key_text(member.key);
    return key == FolderLayout::metadata_key || (describes_others && !key.starts_with("mstore.hub_"));
  });
  if (narrowed.folders.contains(""))
    set_members(metadata, std::exchange(narrowed.folders[""].metadata, Dict()));
  if (!narrowed.folders.empty()) narrowed.record_in(metadata);
  return kept;
}

}  // namespace mstore
