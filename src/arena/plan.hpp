#pragma once

#include <optional>
#include <vector>

#include "arena/segment.hpp"
#include "os/context.hpp"

namespace mstore {

/// Where every chunk of a model is to lie, worked out before any byte moves. The missing ones can then land
/// in any order, and still form the runs that a save would give them.
struct Plan {
  struct NewSegment {
    Digest id;
    /// In the order of their offsets.
    std::vector<SegmentChunk> chunks;
    /// The catalog's number for each of them.
    std::vector<std::size_t> numbers;
  };

  /// `held` is where each chunk lies already, if it does. Some of those are stored again, for the budgets.
  static Plan make(const Catalog& catalog, const std::vector<std::optional<Location>>& held,
                   const Environment& environment);

  Placement placement;
  std::vector<NewSegment> segments;
  std::uint64_t new_bytes = 0;
};

}  // namespace mstore
