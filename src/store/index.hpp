#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "arena/segment_writer.hpp"
#include "store/directory.hpp"

namespace mstore {

namespace sql {
class Database;
class Statement;
}  // namespace sql

/// Says where a chunk may lie already. It is only a cache of the segments' tables: lost, stale or damaged,
/// it is rebuilt; busy, it is read as it stands; and no failure of it reaches the caller.
///
/// For one thread at a time. SQLite's own locks guard the file. Each transaction holds off fork, so that a
/// child inherits none of those locks, and is therefore short and never waits long.
class Index {
 public:
  explicit Index(StoreDirectory store);
  ~Index();

  std::vector<std::optional<Location>> find(std::span<const Digest> digests);

  /// Changes whenever the set of segments does, which saves listing them on every save.
  std::int64_t arena_stamp() const;
  /// Notes segments whose arrival took the stamp from `before` to `after`.
  void record(std::span<const WrittenSegment> segments, std::int64_t before, std::int64_t after);
  void rebuild();

 private:
  /// Each failure moves it down, for the rest of this object's life.
  enum class Stage : std::uint8_t {
    as_found,
    /// The file was damaged, and has been begun again.
    rebuilt,
    /// Another process keeps the file locked. It is read regardless, since any answer is only a hint, and
    /// the segments that it lacks are in `unlisted_`.
    unlocked,
    /// Every segment is in `unlisted_`.
    in_memory,
    given_up,
  };
  using Work = std::function<void(sql::Database&)>;

  bool is_writable() const { return stage_ <= Stage::rebuilt; }
  void attempt(const std::function<void()>& work);
  void transact(const char* begin, const Work& work);
  void connect();
  void disconnect();
  void catch_up();
  void add_segments(std::span<const Digest> ids);

  StoreDirectory store_;
  Stage stage_ = Stage::as_found;
  bool connected_ = false;
  std::unique_ptr<sql::Database> database_;
  std::unique_ptr<sql::Statement> look_up_;
  std::unordered_map<Digest, Location> unlisted_;
};

}  // namespace mstore
