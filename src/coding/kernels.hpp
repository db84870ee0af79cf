#pragma once

#include <cstddef>
#include <cstdint>

// The loops over elements. kernels.cpp is compiled once for each instruction set, so it uses no inline C++
// from elsewhere, which the linker could pick in its AVX2 form for the whole program. It is never sanitised
// and checks nothing: its callers do.
//
// Counts are of elements, and no pointer need be aligned. schema/codings.md defines a residual.
namespace mstore::coding {

/// The most elements that a kernel for groups takes in a call.
inline constexpr std::size_t tile_size = 2048;
inline constexpr unsigned most_groups = 64;
/// Up to this many sort quicker.
inline constexpr unsigned few_groups = 8;
/// A gap of this size is followed by another gap, and not by a change.
inline constexpr unsigned long_gap = 255;

/// An element's group is the exponent of its base less `lowest`, kept within 0 to `groups - 1`.
struct Grouping {
  /// Twice the number of exponents.
  std::uint16_t exponent_scale = 2;
  unsigned lowest = 0;
  unsigned groups = 1;
};

struct Changes {
  std::size_t count = 0;
  std::size_t gaps = 0;
};

struct GapTotals {
  std::size_t changes = 0;
  /// How many elements the gaps and their changes pass.
  std::size_t reach = 0;
};

/// For elements of one width that are all floats, or all integers.
struct Kernels {
  using In = const std::byte*;
  using Out = std::byte*;

  /// Plane k is written at `planes + k * count`.
  void (*split)(In residuals, std::size_t count, Out planes);
  void (*join)(const In* planes, std::size_t count, Out residuals);
  /// The same, for elements whose residuals are on zero.
  void (*split_elements)(In elements, std::size_t count, Out planes);
  void (*join_elements)(const In* planes, std::size_t count, Out elements);

  /// A null base is of zeros. Gives up soon after it has more than `most` changes.
  Changes (*find_changes)(In elements, In base, std::size_t count, std::size_t most, Out gaps, Out residuals);
  GapTotals (*total_gaps)(In gaps, std::size_t size);
  void (*apply_changes)(In gaps, std::size_t size, In residuals, Out elements);

  /// Adds to `sizes`.
  void (*count_groups)(In base, std::size_t count, const Grouping& grouping, std::uint32_t* sizes);
  /// `next`, of `most_groups`, has the place in `sorted` of each group's next residual, and is advanced.
  void (*sort)(In elements, In base, std::size_t count, const Grouping& grouping, std::uint32_t* next,
               Out sorted);
  /// `base` and `elements` may be the same memory.
  void (*unsort)(In sorted, In base, std::size_t count, const Grouping& grouping, std::uint32_t* next,
                 Out elements);

  /// Of the elements' residuals on `base`, or on zero if that is null.
  void (*bit_lengths)(In elements, In base, std::size_t count, std::uint8_t* lengths);
};

using KernelSet = const Kernels&(unsigned width, bool is_float);
KernelSet kernels_baseline;
KernelSet kernels_avx2;

}  // namespace mstore::coding
