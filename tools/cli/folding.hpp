#pragma once

#include <string>
#include <vector>

namespace mstore::cli {

struct Foldable {
  std::string name;
  /// Only items that agree in this are folded together.
  std::string likeness;
};

struct Fold {
  /// As "h.[0-11].attn.weight". It stands for exactly its members.
  std::string name;
  std::vector<std::size_t> members;
};

/// Folds names that differ only in their numbers, in order of first appearance.
std::vector<Fold> fold(const std::vector<Foldable>& items);

}  // namespace mstore::cli
