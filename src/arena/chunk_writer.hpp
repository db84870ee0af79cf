#pragma once

#include <memory_resource>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "arena/stored_model.hpp"

namespace mstore {

/// Where a `ChunkWriter` puts new chunks and looks for old ones. A `.mstore` file has no old ones.
class ChunkSink {
 public:
  virtual ~ChunkSink() = default;

  /// `more` is how many bytes may follow. `lent` bytes stay as they are until `settle`.
  virtual Location append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                          bool lent, std::uint64_t more) = 0;
  virtual void settle() = 0;
  /// Reads what `append` was given.
  virtual void read_back(const Location& location, std::span<std::byte> out) = 0;

  /// Where each chunk may lie already; only a hint.
  virtual std::vector<std::optional<Location>> find(std::span<const Digest> digests) {
    return std::vector<std::optional<Location>>(digests.size());
  }
  virtual Segment open_segment(const Digest& /*id*/) { return {{}, {}, "there is no such segment"}; }
  /// Whether this model's places are good here as they stand.
  virtual bool shares_arena(const StoredModel& /*model*/) const { return false; }
};

/// Cuts storages into chunks and stores each once: hash, look up, compare, else append.
class ChunkWriter {
 public:
  explicit ChunkWriter(ChunkSink& sink) : sink_(sink) {}

  /// Has done with the storages' memory when it returns. After a failure, the sink must be destroyed
  /// before that memory is.
  void write(std::span<const StorageData> storages);

  const Placement& placement() const { return placement_; }
  std::uint64_t bytes_added() const { return bytes_added_; }

 private:
  struct Job {
    const StorageData* storage = nullptr;
    std::uint64_t index = 0;
    std::span<std::byte> scratch;
    /// Empty until they are needed, for a chunk whose digest is known.
    std::span<const std::byte> bytes;
    Digest digest;
    bool zero = false;
    /// Where an equal chunk lies already.
    std::optional<Location> old;
    /// Set while `old` has yet to be compared.
    const Segment* unconfirmed = nullptr;

    std::span<const std::byte> load() {
      if (bytes.empty()) bytes = storage->view(index * chunk_size, scratch);
      return bytes;
    }
  };

  void write_batch(std::span<Job> jobs, std::uint64_t bytes);
  void identify(Job& job) const;
  void look_up(std::span<Job> jobs);
  const Segment* admit(const Location& location, const Job& job);
  static void confirm(Job& job);
  bool may_place(const Job& job, const std::optional<Location>& location) const;
  void place(Job& job);

  ChunkSink& sink_;
  Placement placement_;
  std::shared_ptr<os::Mapping> scratch_;
  std::vector<std::byte> read_back_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<Digest, Location> appended_{&memory_};
  std::unordered_map<Digest, Segment> old_segments_;
  /// Where the current storage's run would continue; empty after a zero chunk.
  std::optional<Location> run_end_;
  /// Whether the current storage's new chunks each fill one huge page.
  bool on_huge_pages_ = false;
  std::size_t run_breaks_ = 0;
  std::uint64_t bytes_added_ = 0;
  std::uint64_t bytes_done_ = 0;
  std::uint64_t bytes_given_ = 0;
};

}  // namespace mstore
