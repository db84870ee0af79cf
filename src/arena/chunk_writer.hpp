#pragma once

#include <algorithm>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "arena/old_bytes.hpp"
#include "arena/stored_model.hpp"
#include "os/context.hpp"

namespace mstore {

[[noreturn]] void throw_collision(const Digest& digest);

/// Where a `ChunkWriter` puts new chunks and looks for old ones. A `.mstore` file has no old ones.
class ChunkSink {
 public:
  virtual ~ChunkSink() = default;

  /// `more` is how many bytes may follow. `lent` bytes stay as they are until `settle`.
  virtual Location append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                          bool lent, std::uint64_t more) = 0;
  virtual void settle() = 0;
  /// Whether `append` has put chunks in this segment.
  virtual bool is_own(const Digest& segment) const = 0;
  /// Reads what `append` was given.
  virtual void read_back(const Location& location, std::span<std::byte> out) = 0;

  /// Where each chunk may lie already; only a hint. From any thread, one at a time.
  virtual std::vector<std::optional<Location>> find(std::span<const Digest> digests) {
    return std::vector<std::optional<Location>>(digests.size());
  }
  /// Thread-safe.
  virtual std::shared_ptr<const Segment> old_segment(const Digest& /*id*/) { return nullptr; }
};

/// Stores chunks whose digests are not known first, as their bytes go by: hash, look up, compare, else
/// append. It shares all that it finds, and only `fit_budgets`, which sees the whole model, gives any of that
/// up.
///
/// For one thread at a time. Its helpers each work on jobs of their own, and take turns to ask the sink.
class ChunkWriter {
 public:
  /// With `direct`, old chunks are compared without entering the page cache.
  ChunkWriter(ChunkSink& sink, Context context, bool direct = false)
      : sink_(sink), context_(std::move(context)), direct_(direct) {}

  /// Lets the storages of `base` keep their places unread. They must lie in the sink's arena.
  void carry_from(const StoredModel& base) { base_ = &base; }
  /// Has done with the storages' memory when it returns. After a failure, the sink must be destroyed
  /// before that memory is.
  void write(std::span<const StorageData> storages);
  /// As `write`, for storages that another writer has put in the sink's arena.
  void adopt(const PlacedChunks& placed);
  /// Once every storage has been given. If there are too many runs, `earlier` is asked where the version
  /// before has the same chunks, so that what was joined for that one is not stored yet again.
  void fit_budgets(const std::function<Placement()>& earlier = nullptr);

  const PlacedChunks& placed() const { return placed_; }
  std::uint64_t bytes_added() const { return bytes_added_; }

 private:
  /// One chunk of a batch. `identify` gives it a digest, `look_up` perhaps a hint, `confirm` turns a true
  /// hint into `old`, and `place` appends it if it has no `old` by then.
  struct Job {
    const StorageData* storage = nullptr;
    std::uint64_t index = 0;
    std::uint32_t length = 0;
    /// Room for the bytes, if the storage has no address.
    std::byte* scratch = nullptr;
    /// Empty until they are needed, for a chunk whose digest is known.
    std::span<const std::byte> bytes;
    Digest digest;
    std::optional<Location> hint;
    /// Where an equal chunk lies already; zeros lie everywhere.
    std::optional<Location> old;

    ChunkShape shape() const {
      return {std::max(storage->size, storage->whole_size), storage->index_in_whole + index};
    }
    std::span<const std::byte> load() {
      if (!bytes.empty()) return bytes;
      if (scratch == nullptr) return bytes = {storage->address + index * chunk_size, length};
      return bytes = storage->view(index * chunk_size, {scratch, length});
    }
  };

  struct Appended {
    Location location;
    /// The caller's own bytes, if it lent them, which are valid until `write` number `call` returns.
    std::span<const std::byte> lent;
    std::uint64_t call = 0;
  };

  /// True if none of the chunks was new.
  bool write_batch(std::span<Job> jobs);
  bool is_carried(const Job& job) const;
  void identify(Job& job) const;
  void look_up(std::span<Job> jobs);
  void confirm(std::span<Job> jobs, OldBytes& old_bytes) const;
  static void confirm(Job& job, std::span<const std::byte> stored);
  std::span<const std::byte> bytes_of_earlier(const Appended& earlier, std::size_t length);
  Location place(Job& job);
  void follow(const Placement& earlier);
  bool read_placed(std::size_t number, std::vector<std::byte>& out);
  Location store_again(std::size_t number, std::uint64_t alignment);

  ChunkSink& sink_;
  Context context_;
  const bool direct_;
  /// Held while the sink is asked to `find`.
  std::mutex finding_;
  const StoredModel* base_ = nullptr;
  PlacedChunks placed_;
  std::shared_ptr<os::Mapping> scratch_;
  std::vector<std::byte> read_back_;
  /// The last duplicate that had to be read back, which tends to come again.
  Location repeated_at_;
  std::vector<std::byte> repeated_;
  std::uint64_t calls_ = 0;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<Digest, Appended> appended_{&memory_};
  /// Whether the current storage's new chunks each fill one huge page.
  bool on_huge_pages_ = false;
  std::uint64_t bytes_added_ = 0;
  std::uint64_t bytes_done_ = 0;
  std::uint64_t bytes_given_ = 0;
};

}  // namespace mstore
