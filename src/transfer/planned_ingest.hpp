#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "arena/plan.hpp"
#include "store/new_segments.hpp"
#include "transfer/chunk_source.hpp"
#include "transfer/leftovers.hpp"

namespace mstore {

/// Fills the new segments of a plan. Like `Ingest` it takes no lock and makes no version.
///
/// A segment is *unbegun* until its first chunk lands, then *being written*, by any number of threads, and is
/// *finished* by whichever brings its last.
class PlannedIngest final : private ChunkReceiver {
 public:
  /// `plan` must outlive it. `on_progress` is told, on any thread, how many bytes have landed. With a
  /// `lasting` stage, what has landed outlasts a failure.
  PlannedIngest(const StoreDirectory& store, const Plan& plan, std::function<void(std::uint64_t)> on_progress,
                const LastingStage* lasting = nullptr);

  /// Each distinct chunk that the plan writes, in the catalog's order.
  const std::vector<WantedChunk>& needed() const { return needed_; }
  /// Has `source` bring some of those. Throws `CorruptError` if one is damaged or left out.
  void fill(ChunkSource& source, std::span<const WantedChunk> wanted);
  /// Once every needed chunk has been filled.
  NewSegments& segments() { return finished_; }

 private:
  struct Target {
    std::size_t segment;
    std::size_t chunk;
  };
  struct Filling {
    std::unique_ptr<PlannedSegmentWriter> writer;
    std::size_t written = 0;
  };

  const Context& context() const override { return context_; }
  void take(std::span<const ArrivingChunk> chunks) override;
  void report() override { on_progress_(bytes_landed_); }

  void keep_what_landed() noexcept;
  void land(const ArrivingChunk& chunk);
  void write(const Target& target, std::span<const std::byte> bytes);

  // Fixed while chunks arrive.
  const Context context_;
  const Plan& plan_;
  const std::function<void(std::uint64_t)> on_progress_;
  const LastingStage* const lasting_;
  std::vector<WantedChunk> needed_;
  /// By the number of a needed chunk.
  std::unordered_multimap<std::size_t, Target> targets_;
  const ChunkSource* source_ = nullptr;
  std::span<const WantedChunk> wanted_;

  /// By position in `wanted_`.
  std::vector<std::atomic<bool>> arrived_;
  std::atomic<std::uint64_t> bytes_landed_ = 0;

  /// Guards what follows.
  std::mutex mutex_;
  std::vector<Filling> filling_;
  NewSegments finished_;
  /// The first, which is the cause of any that follow.
  std::exception_ptr failure_;
};

}  // namespace mstore
