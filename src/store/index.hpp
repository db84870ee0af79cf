#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "arena/segment.hpp"
#include "store/directory.hpp"

namespace mstore {

namespace sql {
class Database;
}

/// Says where a chunk may lie already. It is only a cache of the segments' tables: lost, stale or damaged,
/// it is rebuilt, and no failure of it reaches the caller. For one thread at a time.
class Index {
 public:
  explicit Index(StoreDirectory store);
  ~Index();

  std::vector<std::optional<Location>> find(std::span<const Digest> digests);

  /// Changes whenever the set of segments does, which saves listing them on every save.
  std::int64_t arena_stamp() const;
  /// Notes segments whose arrival took the stamp from `before` to `after`.
  void record(std::span<const std::unique_ptr<SegmentWriter>> segments, std::int64_t before,
              std::int64_t after);
  void rebuild();

 private:
  void attempt(const std::function<void(sql::Database&)>& work);
  void connect();
  void catch_up(sql::Database& database) const;

  enum class Stage : std::uint8_t { as_found, rebuilt, in_memory, given_up };

  StoreDirectory store_;
  Stage stage_ = Stage::as_found;
  std::unique_ptr<sql::Database> database_;
};

}  // namespace mstore
