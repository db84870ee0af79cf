#pragma once

#include <map>
#include <string>
#include <vector>

#include "mstore/value.hpp"

namespace mstore::dcp {

/// Builds a tree from the paths of its leaves, as torch's `unflatten_state_dict` does.
class Nesting {
 public:
  /// `path` starts with a string. Throws `Malformed` if it clashes with another.
  void add(const std::string& name, const std::vector<Key>& path, Value leaf);
  Value finish() { return value_of(0); }

 private:
  struct Node {
    /// By their places in `nodes_`, which are in the order of arrival.
    std::map<Key, std::size_t> children;
    bool is_leaf = false;
    Value leaf;
  };

  Value value_of(std::size_t index);

  std::vector<Node> nodes_{1};
  /// Items of lists that no path leads to, since they were empty dicts.
  std::uint64_t holes_ = 0;
};

}  // namespace mstore::dcp
