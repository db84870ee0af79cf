#pragma once

#include <string>
#include <vector>

#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "tree/names.hpp"

namespace mstore::facade {

/// An encoder's place in a script's tree, which may hold itself or be far larger than its memory.
class TreeWalk {
 protected:
  [[noreturn]] void refuse(const std::string& cause) const {
    std::vector<std::string> parts;
    for (const Key* key : path_) parts.push_back(key_text(*key));
    throw UnsupportedError(
        cat("cannot save ", parts.empty() ? "the root" : quote(join(parts, "/")), ": ", cause));
  }

  void count_value() {
    if (++count_ > limits::tree_nodes)
      refuse(cat("the tree passes the limit of ", limits::tree_nodes, " values"));
  }

  template <typename Encode>
  Value descend(const Key& key, Encode&& encode) {
    path_.push_back(&key);
    if (path_.size() > limits::tree_depth) {
      path_.resize(8);
      refuse(cat("it holds itself, or is nested deeper than the limit of ", limits::tree_depth));
    }
    Value value = encode();
    path_.pop_back();
    return value;
  }

 private:
  std::vector<const Key*> path_;
  std::size_t count_ = 0;
};

}  // namespace mstore::facade
