#pragma once

#include "mstore/store.hpp"
#include "store/commit.hpp"
#include "store/ingest.hpp"

namespace mstore {

/// Throws if the name or a tag is malformed.
void check_commit(const std::string& name, const CommitOptions& options);

/// One new version: an ingest, then its commit. Destroyed before `commit`, it leaves nothing behind.
class Transaction {
 public:
  /// Fails early if the expectation fails already. `lock` must outlive it.
  Transaction(ChangeLock& lock, std::string name, CommitOptions options);

  Ingest& ingest() { return ingest_; }
  /// `description` is of the storages that were ingested, in their order.
  Version commit(const Description& description);

 private:
  void check_expectation(const History& history) const;

  ChangeLock& lock_;
  std::string name_;
  CommitOptions options_;
  Ingest ingest_;
};

}  // namespace mstore
