#include "remote/routes.hpp"

#include <algorithm>
#include <queue>

namespace mstore::remote {
namespace {

constexpr std::size_t most_route_steps = 1024;
constexpr std::size_t most_useful_pieces = 5;

struct RouteStep {
  Piece piece;
  /// The step whose base this piece makes.
  std::optional<std::size_t> after;
  std::size_t depth;
};

}  // namespace

std::optional<Route> cheapest_route(const Holdings& holdings, const Sha256& hash, std::uint32_t length,
                                    const RouteRules& rules) {
  // Writers keep within twice the chunk.
  const std::uint64_t most_cost = 2 * std::uint64_t{length} + deepest_route * piece_overhead;
  std::vector<RouteStep> steps;
  using Costed = std::pair<std::uint64_t, std::size_t>;
  std::priority_queue<Costed, std::vector<Costed>, std::greater<>> frontier;
  const auto consider = [&](const Sha256& chunk, std::optional<std::size_t> after, std::uint64_t cost) {
    for (const Piece& piece : holdings.find(chunk, length)) {
      const std::uint64_t total = cost + piece.length + piece_overhead;
      if (total > most_cost || (rules.is_shunned && rules.is_shunned(piece))) continue;
      if (piece.is_delta() && steps.size() >= most_route_steps) continue;
      frontier.emplace(total, steps.size());
      steps.push_back({piece, after, after ? steps[*after].depth + 1 : 1});
    }
  };
  consider(hash, {}, 0);

  // A chunk is worth a second visit, at a higher cost, only if that leaves more room in depth.
  std::unordered_map<Sha256, std::size_t> shallowest;
  for (; !frontier.empty();) {
    const auto [cost, last] = frontier.top();
    frontier.pop();
    const RouteStep step = steps[last];
    if (step.after && rules.on_ancestor) rules.on_ancestor(step.piece);
    if (!step.piece.is_delta() || (rules.is_held && rules.is_held(step.piece.base))) {
      Route route{{}, cost};
      for (std::optional at = last; at; at = steps[*at].after) route.pieces.push_back(steps[*at].piece);
      std::ranges::reverse(route.pieces);
      return route;
    }
    if (step.depth == deepest_route || step.piece.base.hash == hash) continue;
    const auto [known, fresh] = shallowest.try_emplace(step.piece.base.hash, step.depth);
    if (!fresh && known->second <= step.depth) continue;
    known->second = step.depth;
    consider(step.piece.base.hash, last, cost);
  }
  return {};
}

std::vector<Piece> useful_pieces(const Holdings& holdings, const Route& from_nothing) {
  std::vector<Piece> useful{from_nothing.pieces.front()};
  for (const Piece& piece : holdings.find(useful[0].hash, useful[0].raw_length)) {
    const auto has_its_base = [&](const Piece& other) { return other.base.hash == piece.base.hash; };
    if (piece.is_delta() && piece.length < from_nothing.cost && useful.size() < most_useful_pieces &&
        std::ranges::none_of(useful, has_its_base))
      useful.push_back(piece);
  }
  return useful;
}

}  // namespace mstore::remote
