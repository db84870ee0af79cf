#pragma once

#include <string>
#include <vector>

#include "formats/io/stretch.hpp"
#include "mstore/value.hpp"

// A checkpoint's pickle of metadata, as data.
namespace mstore::dcp {

/// A piece of a tensor, or a value of another kind, and where it was written.
struct Chunk {
  Dims offsets;
  Dims sizes;
  /// Within the checkpoint's folder.
  std::string file;
  std::uint64_t start = 0;
  std::uint64_t length = 0;
};

struct Item {
  /// Its flat name, which is its path joined with dots.
  std::string name;
  /// Strings lead into dicts, and integers into lists.
  std::vector<Key> path;
  bool is_tensor = false;
  /// As in "torch.float32".
  std::string dtype;
  Dims shape;
  /// Empty pieces are left out, unless the tensor is empty too.
  std::vector<Chunk> chunks;
};

/// In the order of the tree that was saved, where that is recorded. Throws `Malformed` or `Unholdable`.
std::vector<Item> parse_metadata(Stretch bytes);

}  // namespace mstore::dcp
