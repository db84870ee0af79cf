#pragma once

#include <memory>

#include "arena/chunk_writer.hpp"
#include "store/new_segments.hpp"
#include "store/open_segments.hpp"

namespace mstore {

/// Takes storages into a store, sharing the chunks that are there, and makes no version. It takes no lock:
/// from before it begins until the commit, a `ChangeLock` must be held, by this process or by another for it.
///
/// It is *open*, for `write` and `adopt`, until one of `hand_over` and `finish`. Destroyed before its
/// segments are published, it leaves nothing behind. For one thread at a time.
class Ingest final : private ChunkSink {
 public:
  /// See `CommitOptions::direct`.
  explicit Ingest(const StoreDirectory& store, bool direct = false);

  /// See `ChunkWriter`. `base` must have been opened under the lock.
  void carry_from(const StoredModel& base) { chunks_.carry_from(base); }
  void write(std::span<const StorageData> storages) { chunks_.write(storages); }
  /// `bytes_added` are those of the ingests that handed them over.
  void adopt(const PlacedChunks& placed, std::uint64_t bytes_added = 0) {
    chunks_.adopt(placed);
    added_by_others_ += bytes_added;
  }

  /// For a part of a model: publishes it, for the ingest that will commit to `adopt`. If none does, gc frees
  /// it.
  const PlacedChunks& hand_over();
  /// For a whole model: fits it to the budgets and syncs it, ready for `publish`. `name` is what it is to be
  /// a version of.
  const PlacedChunks& finish(const std::string& name);
  /// See `NewSegments::publish`.
  std::future<void> publish() { return finished_.publish(index_); }

  std::uint64_t bytes_added() const { return chunks_.bytes_added() + added_by_others_; }

 private:
  Location append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment, bool lent,
                  std::uint64_t more) override;
  void settle() override;
  bool is_own(const Digest& segment) const override;
  void read_back(const Location& location, std::span<std::byte> out) override;
  std::vector<std::optional<Location>> find(std::span<const Digest> digests) override {
    return index_.find(digests);
  }
  std::shared_ptr<const Segment> old_segment(const Digest& id) override { return old_.get(id); }

  void close_segment();

  const StoreDirectory store_;
  const bool direct_;
  Index index_;
  OpenSegments old_;
  NewSegments finished_;
  std::unique_ptr<SegmentWriter> current_;
  ChunkWriter chunks_;
  std::uint64_t added_by_others_ = 0;
};

}  // namespace mstore
