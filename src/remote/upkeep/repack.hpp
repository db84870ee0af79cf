#pragma once

#include <map>
#include <span>
#include <unordered_set>

#include "remote/pieces.hpp"

namespace mstore::remote {

/// Copies pieces into new packs, once however many attempts a gc takes.
class Repacker {
 public:
  Repacker(const Call& call, Backend& backend) : call_(call), backend_(backend) {}

  /// `pieces` are in the order of their places. Afterwards each has a copy at or above the floor, unless its
  /// pack is among the damaged. Throws `MissingObject`.
  void copy(std::span<const Piece> pieces, Stamp floor);

  std::map<Piece::Place, Piece> copies;
  std::unordered_map<Key, Pack> new_packs;
  std::unordered_set<Key> damaged_packs;

 private:
  const Call& call_;
  Backend& backend_;
};

}  // namespace mstore::remote
