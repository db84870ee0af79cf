#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "arena/chunk_writer.hpp"
#include "mstore/store.hpp"
#include "store/history.hpp"
#include "store/index.hpp"
#include "store/locks.hpp"

namespace mstore {

/// Throws if the name or a tag is malformed.
void check_commit(const std::string& name, const CommitOptions& options);

/// One commit in the making. Destroyed before `commit`, it leaves nothing behind.
class Transaction final : private ChunkSink {
 public:
  /// Creates the store if need be, and fails early if the expectation fails already.
  Transaction(const StoreDirectory& store, std::string name, CommitOptions options);

  /// See `ChunkWriter::write`.
  void write(std::span<const StorageData> storages) { chunks_.write(storages); }
  void expect(const Expect& expectation) { options_.expect = expectation; }
  /// Lets the storages of `base`, opened since this transaction began, keep their places unread.
  void carry_from(const StoredModel& base) { base_ = &base; }

  /// A copy passes its `original`, whose time it keeps; and if that has been copied before, no version is
  /// added.
  Version commit(const Description& description, const std::optional<Commit>& original = std::nullopt);

 private:
  Location append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment, bool lent,
                  std::uint64_t more) override;
  void settle() override;
  void read_back(const Location& location, std::span<std::byte> out) override;
  std::vector<std::optional<Location>> find(std::span<const Digest> digests) override;
  Segment open_segment(const Digest& id) override;
  bool shares_arena(const StoredModel& model) const override { return &model == base_; }

  void check_expectation(const History& history) const;
  Commit add_version(History& history, const Digest& id, const std::optional<Commit>& original) const;

  StoreDirectory store_;
  std::string name_;
  CommitOptions options_;
  ChangeLock lock_;
  Index index_;
  std::vector<std::unique_ptr<SegmentWriter>> segments_;
  ChunkWriter chunks_;
  const StoredModel* base_ = nullptr;
};

}  // namespace mstore
