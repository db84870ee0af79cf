#include "store/index.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "base/fork.hpp"
#include "mstore/error.hpp"
#include "os/file_system.hpp"
#include "store/database.hpp"

namespace mstore {
namespace {

// A hit is compared with the stored bytes anyway, so half of the digest will do as the key, and a row id is
// SQLite's fastest. A cache needs no syncs, and a journal file would be one more thing to own and sweep.
constexpr const char* setup = R"(
  PRAGMA journal_mode = MEMORY;
  PRAGMA synchronous = OFF;
  PRAGMA cache_size = -16000;
  CREATE TABLE IF NOT EXISTS chunks (key INTEGER PRIMARY KEY, segment BLOB, offset INTEGER);
  CREATE TABLE IF NOT EXISTS segments (id BLOB PRIMARY KEY) WITHOUT ROWID;
  CREATE TABLE IF NOT EXISTS arena (stamp INTEGER);
)";

std::int64_t key_of(const Digest& digest) {
  return static_cast<std::int64_t>(digest.low);
}

void insert(sql::Database& database, const Digest& segment, std::vector<SegmentChunk> chunks,
            bool replacing) {
  std::ranges::stable_sort(chunks, {}, [](const SegmentChunk& chunk) { return key_of(chunk.digest); });
  sql::Statement replace = database.prepare("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?)");
  sql::Statement offer = database.prepare("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)");
  for (const SegmentChunk& chunk : chunks) {
    // A mappable copy serves every use.
    sql::Statement& statement = replacing || chunk.offset % mappable_alignment == 0 ? replace : offer;
    statement.run(key_of(chunk.digest), segment, std::int64_t{chunk.offset});
  }
  database.prepare("INSERT OR IGNORE INTO segments VALUES (?)").run(segment);
}

bool has_stamp(sql::Database& database, std::int64_t stamp) {
  return database.prepare("SELECT 1 FROM arena WHERE stamp = ?").run(stamp);
}

}  // namespace

Index::Index(StoreDirectory store) : store_(std::move(store)) {}

Index::~Index() {
  const HoldOffFork hold;
  database_.reset();
}

std::int64_t Index::arena_stamp() const {
  const os::Status found = os::status(store_.arena()).value_or(os::Status());
  return found.modified ^ static_cast<std::int64_t>(found.inode << 40);
}

void Index::connect() {
  // SQLite's own choice of mode would shut out the group. Closing a descriptor would drop its locks.
  if (stage_ != Stage::in_memory) ::mknod(store_.index().c_str(), S_IFREG | 0666, 0);
  database_ = std::make_unique<sql::Database>(stage_ == Stage::in_memory ? ":memory:" : store_.index());
  database_->execute(setup);
  catch_up(*database_);
}

void Index::catch_up(sql::Database& database) const {
  if (has_stamp(database, arena_stamp())) return;
  database.execute("BEGIN IMMEDIATE");
  const std::int64_t stamp = arena_stamp();
  std::set<Digest> indexed;
  {
    sql::Statement rows = database.prepare("SELECT id FROM segments");
    for (bool more = rows.run(); more; more = rows.next()) indexed.insert(rows.digest(0));
  }
  const std::vector<Digest> present = store_.segment_ids();
  if (!std::ranges::includes(std::set(present.begin(), present.end()), indexed)) {
    database.execute("DELETE FROM chunks; DELETE FROM segments");
    indexed.clear();
  }
  for (const Digest& id : present) {
    if (indexed.contains(id)) continue;
    try {
      insert(database, id, Segment::open(store_.segment(id), id).read_table(), false);
    } catch (const Error&) {
      // Nothing can be shared with a segment that cannot be read.
    }
  }
  database.execute("DELETE FROM arena");
  database.prepare("INSERT INTO arena VALUES (?)").run(stamp);
  database.execute("COMMIT");
}

void Index::attempt(const std::function<void(sql::Database&)>& work) {
  // No transaction outlives this lock, so a forked child inherits none of SQLite's.
  const HoldOffFork hold;
  while (stage_ != Stage::given_up) {
    try {
      if (!database_) connect();
      return work(*database_);
    } catch (const sql::Failure& failure) {
      database_.reset();
      const bool rebuildable = stage_ == Stage::as_found && !failure.busy;
      if (rebuildable) store_.file_system().remove_quietly(store_.index());
      stage_ = rebuildable ? Stage::rebuilt : stage_ == Stage::in_memory ? Stage::given_up : Stage::in_memory;
    } catch (const Error&) {
      database_.reset();
      stage_ = Stage::given_up;
    }
  }
}

std::vector<std::optional<Location>> Index::find(std::span<const Digest> digests) {
  std::vector<std::optional<Location>> found(digests.size());
  attempt([&](sql::Database& database) {
    database.execute("BEGIN");
    {
      sql::Statement row = database.prepare("SELECT segment, offset FROM chunks WHERE key = ?");
      for (std::size_t i = 0; i < digests.size(); ++i) {
        if (row.run(key_of(digests[i])))
          found[i] = {row.digest(0), static_cast<std::uint64_t>(row.integer(1))};
      }
    }
    database.execute("COMMIT");
  });
  return found;
}

void Index::record(std::span<const std::unique_ptr<SegmentWriter>> segments, std::int64_t before,
                   std::int64_t after) {
  attempt([&](sql::Database& database) {
    database.execute("BEGIN IMMEDIATE");
    for (const auto& segment : segments) insert(database, segment->id(), segment->chunks(), true);
    database.prepare("UPDATE arena SET stamp = ? WHERE stamp = ?").run(after, before);
    database.execute("COMMIT");
  });
}

void Index::rebuild() {
  store_.file_system().remove_quietly(store_.index());
  attempt([](sql::Database&) {});
}

}  // namespace mstore
