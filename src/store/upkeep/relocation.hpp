#pragma once

#include <unordered_map>

#include "store/upkeep/census.hpp"

namespace mstore {

/// Another place with the same chunk.
struct Move {
  Location to;
  /// The old place is damaged or about to go. Other moves only save space, and yield to the budgets.
  bool forced = false;
};
using Moves = std::unordered_map<Location, Move>;

/// For each live chunk that exists twice, points the lesser copies at one that is sound.
Moves plan_merges(const StoreDirectory& store, const Census& census);

/// Syncs the arena, replaces the manifests that `moves` concern, and syncs them. False if none changed.
bool apply_moves(const StoreDirectory& store, const Census& census, const Moves& moves);

}  // namespace mstore
