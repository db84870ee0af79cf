#pragma once

#include "model/catalog.hpp"
#include "os/file_lock.hpp"
#include "store/locks.hpp"

namespace mstore {

/// Stages segments so that they outlast a failure or a kill, for the next transfer to go on from. Like all of
/// `tmp/`, gc sweeps them.
class LastingStage {
 public:
  explicit LastingStage(const StoreDirectory& store);
  LastingStage(const LastingStage&) = delete;
  LastingStage& operator=(const LastingStage&) = delete;
  ~LastingStage();

  os::StagedFile stage(const Digest& segment) const;

 private:
  const StoreDirectory& store_;
  const std::string name_ = Digest::random().hex();
  /// Held while the segments are being written.
  os::FileLock lock_;
};

/// Moves into the arena what had arrived of the abandoned segments that were to hold any of this model.
void adopt_leftovers(ChangeLock& lock, const Catalog& catalog);

}  // namespace mstore
