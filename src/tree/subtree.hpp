#pragma once

#include <string>

#include "mstore/model.hpp"
#include "tree/tables.hpp"

namespace mstore {

/// The part of a tree that has one flat name. Where nothing has it, the members of a dict whose keys go on
/// from it with '/' or '.' serve, less that prefix: so "state_dict/encoder" is a module's own state dict.
class Subtree {
 public:
  /// An empty `name` is the whole tree. Throws `NotFoundError`, or `ConflictError` if two paths give the
  /// name.
  Subtree(const TreeTables& tables, std::string name);

  /// With no '/' at its end.
  const std::string& name() const { return name_; }
  /// Globs on the whole tree's names, for these on the subtree's.
  Globs widen(const Globs& select) const;
  /// From the whole tree, or from what `widen`'s globs have left of it.
  Value cut_from(Value tree) const;

 private:
  const TreeTables& tables_;
  std::string name_;
  /// What follows `name_` in the flat names.
  char separator_ = '/';
};

/// The dict in `tree` that is most likely wanted as a state dict, by its flat name. Empty if there is none
/// below the root.
std::string likeliest_state_dict(const Value& tree);

}  // namespace mstore
