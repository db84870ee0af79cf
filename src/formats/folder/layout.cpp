#include "formats/folder/layout.hpp"

#include "base/text.hpp"
#include "tree/names.hpp"

namespace mstore {

FolderLayout FolderLayout::from(const Dict& metadata) {
  FolderLayout layout;
  const Value* recorded = metadata.find(std::string(metadata_key));
  if (recorded == nullptr) return {{{"", {}}}};
  const auto refuse = [] {
    throw FormatError(cat("the metadata ", quote(metadata_key), " is malformed, or leads out of the folder"));
  };
  if (recorded->get_if<Dict>() == nullptr) refuse();
  for (const Member& member : recorded->as<Dict>().members) {
    const std::string path = key_text(member.key);
    if (member.value.get_if<Dict>() == nullptr || !is_safe_relative_path(path)) refuse();
    const std::size_t split = path.rfind('/') + 1;
    layout.folders[path.substr(0, split)] = {path.substr(split), member.value.as<Dict>()};
  }
  return layout;
}

void FolderLayout::record_in(Dict& metadata) const {
  if (folders.size() == 1 && folders.contains("") && folders.at("").file == usual_file) return;
  Dict recorded;
  for (const auto& [prefix, weights] : folders) recorded.append(prefix + weights.file, weights.metadata);
  metadata.set(std::string(metadata_key), std::move(recorded));
}

}  // namespace mstore
