#pragma once

#include <map>
#include <string>
#include <string_view>

#include "mstore/value.hpp"

namespace mstore {

/// Which folders of an imported model held weights, and under what file names, so that an export can put
/// them back. It travels in the metadata, unless it is the usual one.
struct FolderLayout {
  static constexpr std::string_view metadata_key = "mstore.folders";
  static constexpr std::string_view usual_file = "model.safetensors";
  static constexpr std::string_view index_suffix = ".index.json";

  struct Weights {
    /// If an index of this name with `index_suffix` is attached, it gives the shards.
    std::string file{usual_file};
    /// A subfolder's own; the top folder's is the model's.
    Dict metadata;
  };

  static FolderLayout from(const Dict& metadata);
  void record_in(Dict& metadata) const;

  /// By prefix: "" for the top, else as "unet/".
  std::map<std::string, Weights> folders;
};

}  // namespace mstore
