#include "store/index.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>
#include <thread>

#include "base/fork.hpp"
#include "base/text.hpp"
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

/// How long another process may keep the file locked before it is read regardless.
constexpr std::chrono::milliseconds patience{300};
constexpr std::size_t rows_in_a_transaction = 50'000;

std::int64_t key_of(const Digest& digest) {
  return static_cast<std::int64_t>(digest.low);
}

/// Such a copy serves every use.
bool is_mappable(const SegmentChunk& chunk) {
  return chunk.offset % mappable_alignment == 0;
}

/// A key and an offset.
using Row = std::pair<std::int64_t, std::int64_t>;

/// Many in each statement, and in order, which spares SQLite most of its work for a row.
void insert_rows(sql::Database& database, const char* on_conflict, const Digest& segment,
                 std::vector<Row> rows) {
  std::ranges::sort(rows);
  std::span<const Row> left = rows;
  for (const std::size_t together : {std::size_t{128}, std::size_t{1}}) {
    if (left.size() < together) continue;
    std::string text =
        cat("INSERT OR ", on_conflict, " INTO chunks (segment, key, offset) VALUES (?1, ?, ?)");
    for (std::size_t i = 1; i < together; ++i) text += ", (?1, ?, ?)";
    sql::Statement statement = database.prepare(text.c_str());
    for (; left.size() >= together; left = left.subspan(together))
      statement.run_on_pairs(segment, left.first(together));
  }
}

void insert(sql::Database& database, const Digest& segment, const std::vector<SegmentChunk>& chunks,
            bool replacing) {
  std::vector<Row> preferred;
  std::vector<Row> offered;
  for (const SegmentChunk& chunk : chunks)
    (replacing || is_mappable(chunk) ? preferred : offered).emplace_back(key_of(chunk.digest), chunk.offset);
  insert_rows(database, "REPLACE", segment, std::move(preferred));
  insert_rows(database, "IGNORE", segment, std::move(offered));
  database.prepare("INSERT OR IGNORE INTO segments VALUES (?)").run(segment);
}

/// Nothing can be shared with a segment that cannot be read.
std::optional<std::vector<SegmentChunk>> table_of(const StoreDirectory& store, const Digest& id) {
  try {
    return Segment::open(store.segment(id), id).read_table();
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

Index::Index(StoreDirectory store) : store_(std::move(store)) {}

Index::~Index() {
  disconnect();
}

std::int64_t Index::arena_stamp() const {
  const os::Status found = os::status(store_.arena()).value_or(os::Status());
  return found.modified ^ static_cast<std::int64_t>(found.inode << 40);
}

void Index::transact(const char* begin, const Work& work) {
  for (const auto deadline = std::chrono::steady_clock::now() + patience;;) {
    {
      const HoldOffFork hold;
      try {
        if (begin != nullptr) database_->execute(begin);
        work(*database_);
        if (begin != nullptr) database_->execute("COMMIT");
        return;
      } catch (const sql::Failure& failure) {
        database_->roll_back();
        if (!failure.busy || std::chrono::steady_clock::now() >= deadline) throw;
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Index::connect() {
  using Locking = sql::Database::Locking;
  if (stage_ != Stage::in_memory) {
    // SQLite's own choice of mode would shut out the group. Closing a descriptor would drop its locks.
    ::mknod(store_.index().c_str(), S_IFREG | 0666, 0);
    const HoldOffFork hold;
    database_ = std::make_unique<sql::Database>(store_.index(),
                                                is_writable() ? Locking::usual : Locking::none_and_read_only);
  }
  if (is_writable()) transact(nullptr, [](sql::Database& database) { database.execute(setup); });
  catch_up();
  connected_ = true;
}

void Index::disconnect() {
  const HoldOffFork hold;
  look_up_.reset();
  database_.reset();
  connected_ = false;
}

void Index::catch_up() {
  // Taken before the listing, so that a segment which arrives in between makes it stale.
  const std::int64_t stamp = arena_stamp();
  bool fresh = false;
  std::set<Digest> indexed;
  if (database_) {
    transact("BEGIN", [&](sql::Database& database) {
      fresh = database.prepare("SELECT 1 FROM arena WHERE stamp = ?").run(stamp);
      if (fresh) return;
      sql::Statement rows = database.prepare("SELECT id FROM segments");
      for (bool more = rows.run(); more; more = rows.next()) indexed.insert(rows.digest(0));
    });
  }
  if (fresh) return;

  std::vector<Digest> present = store_.segment_ids();
  if (!std::ranges::includes(std::set(present.begin(), present.end()), indexed)) {
    indexed.clear();
    if (is_writable()) {
      transact("BEGIN IMMEDIATE", [](sql::Database& database) {
        database.execute("DELETE FROM chunks; DELETE FROM segments; DELETE FROM arena");
      });
    }
  }
  std::erase_if(present, [&](const Digest& id) { return indexed.contains(id); });
  add_segments(present);
  if (!is_writable()) return;
  transact("BEGIN IMMEDIATE", [&](sql::Database& database) {
    database.execute("DELETE FROM arena");
    database.prepare("INSERT INTO arena VALUES (?)").run(stamp);
  });
}

void Index::add_segments(std::span<const Digest> ids) {
  while (!ids.empty()) {
    std::vector<std::pair<Digest, std::vector<SegmentChunk>>> tables;
    for (std::size_t rows = 0; !ids.empty() && rows < rows_in_a_transaction; ids = ids.subspan(1)) {
      if (auto table = table_of(store_, ids[0]))
        rows += tables.emplace_back(ids[0], std::move(*table)).second.size();
    }
    if (is_writable()) {
      transact("BEGIN IMMEDIATE", [&](sql::Database& database) {
        for (const auto& [id, chunks] : tables) insert(database, id, chunks, false);
      });
      continue;
    }
    for (const auto& [id, chunks] : tables) {
      for (const SegmentChunk& chunk : chunks) {
        if (is_mappable(chunk) || !unlisted_.contains(chunk.digest))
          unlisted_[chunk.digest] = {id, chunk.offset};
      }
    }
  }
}

void Index::attempt(const std::function<void()>& work) {
  while (stage_ != Stage::given_up) {
    try {
      if (!connected_) connect();
      return work();
    } catch (const sql::Failure& failure) {
      disconnect();
      if (failure.busy && is_writable()) {
        stage_ = Stage::unlocked;
      } else if (stage_ == Stage::as_found) {
        store_.file_system().remove_quietly(store_.index());
        stage_ = Stage::rebuilt;
      } else {
        stage_ = Stage::in_memory;
      }
    } catch (const Error&) {
      disconnect();
      stage_ = Stage::given_up;
    }
  }
}

std::vector<std::optional<Location>> Index::find(std::span<const Digest> digests) {
  std::vector<std::optional<Location>> found(digests.size());
  for (std::size_t first = 0; first < digests.size(); first += rows_in_a_transaction) {
    attempt([&] {
      if (!database_) return;
      transact("BEGIN", [&](sql::Database& database) {
        if (!look_up_)
          look_up_ = std::make_unique<sql::Statement>(
              database.prepare("SELECT segment, offset FROM chunks WHERE key = ?"));
        sql::Statement& row = *look_up_;
        for (std::size_t i = first; i < std::min(digests.size(), first + rows_in_a_transaction); ++i) {
          // A garbled offset must not pass for a chunk of zeros.
          if (row.run(key_of(digests[i])) && row.integer(1) > 0)
            found[i] = {row.digest(0), static_cast<std::uint64_t>(row.integer(1))};
        }
        row.reset();
      });
    });
  }
  for (std::size_t i = 0; !unlisted_.empty() && i < digests.size(); ++i) {
    if (const auto listed = unlisted_.find(digests[i]); listed != unlisted_.end()) found[i] = listed->second;
  }
  return found;
}

void Index::record(std::span<const WrittenSegment> segments, std::int64_t before, std::int64_t after) {
  attempt([&] {
    // The stamp then stays stale, and the next writer that can will add them.
    if (!is_writable()) return;
    for (const WrittenSegment& segment : segments) {
      transact("BEGIN IMMEDIATE", [&](sql::Database& database) {
        insert(database, segment.id, segment.chunks, true);
        if (&segment == &segments.back())
          database.prepare("UPDATE arena SET stamp = ? WHERE stamp = ?").run(after, before);
      });
    }
  });
}

void Index::rebuild() {
  store_.file_system().remove_quietly(store_.index());
  attempt([] {});
}

}  // namespace mstore
