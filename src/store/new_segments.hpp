#pragma once

#include <future>
#include <vector>

#include "store/index.hpp"

namespace mstore {

/// The segments that one ingest has finished. They are *written*, in `tmp/`; then *synced*; then *published*,
/// in the arena. Destroyed before that, they leave nothing behind. For one thread at a time.
class NewSegments {
 public:
  /// With `direct`, it leaves none of them in the page cache.
  explicit NewSegments(StoreDirectory store, bool direct = false)
      : store_(std::move(store)), direct_(direct) {}

  /// A file in `tmp/` for the segment with this id.
  os::StagedFile stage(const Digest& id) const { return store_.stage(store_.segment(id)); }
  void add(WrittenSegment segment);
  bool contains(const Digest& id) const { return positions_.contains(id); }
  /// Before `publish`.
  void read(const Location& location, std::span<std::byte> out) const;

  /// All together, so that no segment's flush holds up the writing of the next.
  void sync();
  /// Needs the store's lock, held by this process or for it. The arena is synced by the commit that names
  /// them. They are in `index` once the result has been waited for, which it must be, or be destroyed, before
  /// either is.
  std::future<void> publish(Index& index);

 private:
  void sync_next();

  StoreDirectory store_;
  bool direct_;
  std::vector<WrittenSegment> segments_;
  std::unordered_map<Digest, std::size_t> positions_;
  /// The first so many are synced, and closed.
  std::size_t synced_ = 0;
};

}  // namespace mstore
