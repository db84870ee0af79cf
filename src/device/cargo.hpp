#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// Which bytes share a buffer on their way to or from a device.
namespace mstore::device {

/// Tests shrink these. Sizes are multiples of `piece_alignment`.
struct RingShape {
  /// Large enough that a script's part in each copy is a fraction of the time on the bus.
  std::uint64_t buffer_size = 32 << 20;
  /// One on the bus, one queued behind it, and two that threads are filling or emptying. At least two.
  std::size_t buffers = 4;
  /// Up to here, starting a copy costs more than the copy.
  std::uint64_t largest_small = 256 << 10;
  /// What one thread fills at a time.
  std::uint64_t job_size = 2 << 20;
};

/// Ranges are cut at multiples of this, and so between elements.
inline constexpr std::uint64_t piece_alignment = 256;

/// Bytes of one of the arrays that a bus knows by number.
struct Piece {
  std::uint32_t array = 0;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  /// Where they lie in main memory, from the start of the buffer.
  std::uint64_t position = 0;
};

/// What one buffer carries on one trip.
struct Cargo {
  /// End to end from the start of the buffer. They cross in one copy, and the device parts or joins them.
  std::vector<Piece> small;
  /// Each has a copy of its own.
  std::vector<Piece> large;
  std::uint64_t bytes = 0;
  /// How much of the buffer they take.
  std::uint64_t extent = 0;
};

/// Fills buffers with the ranges in their order, cutting those that are not small.
std::vector<Cargo> pack(std::span<const Piece> ranges, const RingShape& shape);

}  // namespace mstore::device
