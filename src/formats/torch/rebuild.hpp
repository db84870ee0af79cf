#pragma once

#include "formats/torch/storage.hpp"
#include "mstore/value.hpp"

namespace mstore::torch {

/// Throws `Unholdable`, naming them, if the pickle mentions globals that `rebuild` does not know.
void check_globals(const Pickle& pickle);

/// The tree that unpickling would give. `path` is what warnings name.
Value rebuild(const Pickle& pickle, const Storages& storages, const std::string& path);

}  // namespace mstore::torch
