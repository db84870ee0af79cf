#pragma once

#include <set>
#include <string>

#include "formats/torch/script.hpp"
#include "formats/torch/storage.hpp"
#include "mstore/value.hpp"

namespace mstore::torch {

/// Where a tree falls short of its pickle.
struct Shortfall {
  /// What could be held only as something plainer.
  std::set<std::string> changes;
  /// The classes and functions that the pickle names, and the tree does not.
  std::set<std::string> dropped_types;
  /// How many values repeats may yet add, beyond what each pickle's size allows. A model's pickles share it.
  std::uint64_t spare_values = 1 << 18;
};

/// The tree that unpickling would give, with a record for each object. `script` is null but for TorchScript.
Value rebuild(const Pickle& pickle, const Storages& storages, ScriptClasses* script, Shortfall& shortfall);

}  // namespace mstore::torch
