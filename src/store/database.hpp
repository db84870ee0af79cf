#pragma once

#include <sqlite3.h>

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/digest.hpp"

// As much of SQLite as the index needs, with RAII and exceptions.
namespace mstore::sql {

struct Failure : std::runtime_error {
  explicit Failure(int status) : std::runtime_error(sqlite3_errstr(status)), busy(status == SQLITE_BUSY) {}
  bool busy;
};

class Statement {
 public:
  Statement(sqlite3* database, const char* text) {
    sqlite3_stmt* prepared = nullptr;
    check(sqlite3_prepare_v2(database, text, -1, &prepared, nullptr));
    statement_.reset(prepared);
  }

  /// Starts afresh with these parameters, which must outlive the rows. True if there is a first row.
  template <typename... Parameters>
  bool run(const Parameters&... parameters) {
    sqlite3_reset(statement_.get());
    [[maybe_unused]] int position = 0;
    (bind(++position, parameters), ...);
    return next();
  }
  /// As `run`, for a statement with `?1` and then two parameters for each pair.
  void run_on_pairs(const Digest& first, std::span<const std::pair<std::int64_t, std::int64_t>> pairs) {
    sqlite3_reset(statement_.get());
    int position = 1;
    bind(position, first);
    for (const auto& [left, right] : pairs) {
      bind(++position, left);
      bind(++position, right);
    }
    next();
  }
  /// Lets go of the rows, so that the transaction can end.
  void reset() { sqlite3_reset(statement_.get()); }
  bool next() {
    const int status = sqlite3_step(statement_.get());
    if (status != SQLITE_ROW && status != SQLITE_DONE) throw Failure(status);
    return status == SQLITE_ROW;
  }

  std::int64_t integer(int column) { return sqlite3_column_int64(statement_.get(), column); }
  Digest digest(int column) {
    const void* bytes = sqlite3_column_blob(statement_.get(), column);
    if (sqlite3_column_bytes(statement_.get(), column) != sizeof(Digest)) throw Failure(SQLITE_CORRUPT);
    return load_unaligned<Digest>(bytes);
  }

 private:
  static void check(int status) {
    if (status != SQLITE_OK) throw Failure(status);
  }
  void bind(int position, std::int64_t value) {
    check(sqlite3_bind_int64(statement_.get(), position, value));
  }
  void bind(int position, const Digest& value) {
    check(sqlite3_bind_blob(statement_.get(), position, &value, sizeof value, nullptr));
  }

  std::unique_ptr<sqlite3_stmt, decltype(&sqlite3_finalize)> statement_{nullptr, sqlite3_finalize};
};

class Database {
 public:
  enum class Locking : std::uint8_t { usual, none_and_read_only };

  Database(const std::string& path, Locking locking) {
    std::string uri = "file://";
    for (const char letter : path) {
      uri += letter == '%' ? "%25" : letter == '?' ? "%3f" : letter == '#' ? "%23" : std::string(1, letter);
    }
    if (locking == Locking::none_and_read_only) uri += "?mode=ro&nolock=1";
    sqlite3* opened = nullptr;
    const int status = sqlite3_open_v2(
        uri.c_str(), &opened, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_URI, nullptr);
    database_.reset(opened);
    if (status != SQLITE_OK) throw Failure(status);
    // Long enough for a reader to finish. Longer waits are the caller's, who can let a fork by.
    sqlite3_busy_timeout(opened, 10);
  }

  Statement prepare(const char* text) { return {database_.get(), text}; }
  void execute(const char* text) {
    const int status = sqlite3_exec(database_.get(), text, nullptr, nullptr, nullptr);
    if (status != SQLITE_OK) throw Failure(status);
  }
  /// Does nothing outside a transaction.
  void roll_back() { sqlite3_exec(database_.get(), "ROLLBACK", nullptr, nullptr, nullptr); }

 private:
  std::unique_ptr<sqlite3, decltype(&sqlite3_close)> database_{nullptr, sqlite3_close};
};

}  // namespace mstore::sql
