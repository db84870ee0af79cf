#pragma once

#include <functional>
#include <optional>
#include <span>

#include "arena/placement.hpp"
#include "os/context.hpp"

// A reader opens each of a version's segments and maps each of its runs. Writers and gc keep both counts
// small by storing chunks again, the cheapest first.
namespace mstore::budget {

constexpr std::size_t segments(std::uint64_t model_bytes, std::uint64_t segment_size) {
  return 96 + model_bytes / (segment_size / 2);
}

/// What a placement asks of a reader.
struct Spread {
  std::size_t segments = 0;
  /// Runs that are not the first of their storage. Zeros are no run.
  std::size_t run_breaks = 0;
  std::size_t allowed_segments = 0;
  std::size_t allowed_run_breaks = 0;

  static Spread of(std::span<const ChunkShape> shapes, const Placement& places,
                   const Environment& environment);
  bool within_budgets() const { return segments <= allowed_segments && run_breaks <= allowed_run_breaks; }
};

/// Whether to join segments, of which the largest holds `largest` of their `total` bytes. Each byte then ends
/// among twice as many, so none is moved more than a few times, however long the history.
constexpr bool worth_joining(std::uint64_t largest, std::uint64_t total) {
  return largest <= total - largest;
}

/// Finds a place for the chunk with this number, right after the last one if the alignment allows.
using Append = std::function<Location(std::size_t number, std::uint64_t alignment)>;

/// Places a model within the budgets. `held` is where each chunk lies already, if it does; `append` is
/// called, in order, for the others and for those that are given up. Segments that `is_own` are kept.
Placement place(std::span<const ChunkShape> shapes, std::span<const Digest> digests,
                std::vector<std::optional<Location>> held, const Environment& environment,
                const Append& append, const std::function<bool(const Digest& segment)>& is_own = nullptr);

}  // namespace mstore::budget
