#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "remote/pieces.hpp"

namespace mstore::remote {

/// The most pieces that one chunk is made from.
inline constexpr std::size_t deepest_route = 64;
/// About what a piece adds to the tables that a reader fetches.
inline constexpr std::uint64_t piece_overhead = 192;

/// A way to make a chunk: its own piece, then that one's base's, and so on. If the last is a delta, the host
/// holds its base.
struct Route {
  std::vector<Piece> pieces;
  /// Their bytes and overheads.
  std::uint64_t cost = 0;
};

/// Each may be empty.
struct RouteRules {
  std::function<bool(const ChunkName& base)> is_held;
  std::function<bool(const Piece& piece)> is_shunned;
  /// Told of each piece beyond a route's first that would serve a host with the right base.
  std::function<void(const Piece& piece)> on_ancestor;
};

/// Empty if there is none within the limits of depth and size. The work is bounded, whatever the tables hold.
std::optional<Route> cheapest_route(const Holdings& holdings, const Sha256& hash, std::uint32_t length,
                                    const RouteRules& rules = {});

/// The pieces of a chunk that are worth listing and keeping: the first of its route from nothing, and the
/// smallest few deltas on other bases that beat that route.
std::vector<Piece> useful_pieces(const Holdings& holdings, const Route& from_nothing);

}  // namespace mstore::remote
