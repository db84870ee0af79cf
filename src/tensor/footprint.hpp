#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "mstore/tensor.hpp"

namespace mstore {

/// The addresses that a tensor covers: equal runs, repeated along a few axes.
class Footprint {
 public:
  /// The tensor must have an address, and at least one element.
  explicit Footprint(const TensorView& tensor);

  std::uintptr_t begin() const { return begin_; }
  std::uintptr_t end() const { return end_; }
  /// It covers everything from `begin` to `end`.
  bool solid() const { return axes_.empty(); }

  /// Calls `visit(from, to)` for the part of each run that lies within [low, high).
  template <typename Visit>
  void for_each_run(std::uintptr_t low, std::uintptr_t high, Visit&& visit) const {
    if (begin_ < high && low < end_) descend(axes_.size(), begin_, low, high, visit);
  }

 private:
  struct Axis {
    std::uint64_t length, stride;
    /// The extent of one step along this axis.
    std::uint64_t inner;
  };

  template <typename Visit>
  void descend(std::size_t depth, std::uintptr_t start, std::uintptr_t low, std::uintptr_t high,
               Visit& visit) const {
    if (depth == 0) return visit(std::max(start, low), std::min(start + run_, high));
    const Axis& axis = axes_[depth - 1];
    const std::uint64_t first = start + axis.inner > low ? 0 : (low - start - axis.inner) / axis.stride + 1;
    for (std::uint64_t i = first; i < axis.length && start + i * axis.stride < high; ++i) {
      descend(depth - 1, start + i * axis.stride, low, high, visit);
    }
  }

  std::uintptr_t begin_;
  std::uintptr_t end_;
  std::uint64_t run_;
  /// By rising stride.
  std::vector<Axis> axes_;
};

}  // namespace mstore
