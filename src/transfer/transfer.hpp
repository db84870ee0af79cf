#pragma once

#include "store/locks.hpp"
#include "transfer/chunk_source.hpp"
#include "transfer/held_chunks.hpp"

namespace mstore {

/// The one way that models come into a store from elsewhere. It holds the store's lock for as long as it
/// lives, so that what one model has brought or checked serves the next. For one thread at a time.
class Transfer {
 public:
  /// Creates the store if need be.
  explicit Transfer(const StoreDirectory& destination) : lock_(destination), held_(destination) {}

  struct Receipt {
    /// What the source gave.
    std::uint64_t moved_bytes = 0;
    /// What was written, which also counts chunks that were stored again for the budgets.
    std::uint64_t bytes_added = 0;
  };
  /// Makes the model whole and durable in the store, asking `source` only for the chunks that are missing or
  /// damaged there. It checks the catalog's id and every chunk's hash. The caller makes it a version, under
  /// `lock`.
  /// `previous` is the model in the store that it most likely follows. With a `proof`, the source checks the
  /// SHA-256 of what it gives and shows its own progress, and what it gave outlasts a failure.
  Receipt receive(const Catalog& catalog, ChunkSource& source, const std::optional<Digest>& previous = {},
                  const Proof& proof = {});

  ChangeLock& lock() { return lock_; }
  HeldChunks& held() { return held_; }

 private:
  ChangeLock lock_;
  HeldChunks held_;
};

}  // namespace mstore
