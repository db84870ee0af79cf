#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tensor/footprint.hpp"

namespace mstore {

/// A distinct tensor in memory.
struct Occupant {
  const TensorView* tensor;
  Footprint footprint;
};

/// Tensors that belong in one storage.
struct Group {
  /// Indexes of occupants.
  std::vector<std::uint32_t> members;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  /// The members cover every byte from `begin` to `end`.
  bool solid = false;
  /// Zeros to put before `begin`, so that every member is aligned.
  std::uint64_t padding = 0;
};

/// Finds the tensors that share a byte, or together cover a gapless range of one buffer.
/// Only groups of two or more are returned; every other occupant stands alone.
std::vector<Group> find_groups(std::span<const Occupant> occupants);

}  // namespace mstore
