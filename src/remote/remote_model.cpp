#include "remote/remote_model.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "base/text.hpp"

namespace mstore::remote {

/// One order, in rounds. Each plans routes for the chunks that are left, round what has failed so far.
class RemoteModel::Fetch {
 public:
  Fetch(const RemoteModel& model, const Call& call, const ChunkOrder& order)
      : model_(model),
        call_(call),
        order_(order),
        backend_(model.client_.backend()),
        where_(*model.whereabouts_.lock()),
        left_(order.chunks.size()) {
    std::iota(left_.begin(), left_.end(), 0);
  }

  std::uint64_t run() {
    while (!left_.empty()) {
      look_for_bases();
      std::vector<Route> routes = plan();
      if (routes.size() < left_.size() || wants_ancestry(routes)) {
        if (!where_->has_ancestry && !where_->manifest->ancestry.empty()) {
          read_ancestry();
          continue;
        }
        if (where_->lacks_a_pack && follow_gc()) continue;
      }
      give_up_all_but(routes.size());
      run_round(routes);
    }
    return moved_;
  }

 private:
  static constexpr int most_rounds = 8;
  static constexpr int most_moves = 100;
  /// Damage may be the network's, so a piece gets a second try.
  static constexpr int most_strikes = 2;

  void look_for_bases() {
    if (order_.local == nullptr) return;
    std::vector<Digest> unknown;
    const std::vector<PieceTable>& tables = where_->holdings.tables();
    for (; tables_searched_ < tables.size(); ++tables_searched_) {
      for (const ChunkName& base : tables[tables_searched_].bases()) {
        if (held_.try_emplace(base.digest, false).second) unknown.push_back(base.digest);
      }
    }
    const std::vector<bool> found = order_.local->holds(unknown);
    for (std::size_t i = 0; i < unknown.size(); ++i) held_[unknown[i]] = found[i];
  }

  bool is_held(const ChunkName& base) const {
    const auto found = held_.find(base.digest);
    return found != held_.end() && found->second;
  }

  /// Moves the chunks that have a route to the front of `left_`.
  std::vector<Route> plan() {
    const RouteRules rules{.is_held = [&](const ChunkName& base) { return is_held(base); },
                           .is_shunned =
                               [&](const Piece& piece) {
                                 const auto found = strikes_.find(piece.place());
                                 return lost_packs_.contains(piece.pack) ||
                                        (found != strikes_.end() && found->second >= most_strikes);
                               }};
    std::ranges::sort(left_);
    std::vector<Route> routes;
    std::vector<std::size_t> routed;
    std::vector<std::size_t> unrouted;
    for (const std::size_t position : left_) {
      const std::size_t number = order_.chunks[position];
      std::optional<Route> route;
      if (rounds_ < most_rounds)
        route =
            cheapest_route(where_->holdings, manifest().hashes[number], manifest().lengths[number], rules);
      (route ? routed : unrouted).push_back(position);
      if (route) routes.push_back(std::move(*route));
      if (position % 1024 == 1023) call_.report();
    }
    left_ = std::move(routed);
    left_.insert(left_.end(), unrouted.begin(), unrouted.end());
    return routes;
  }

  /// Whether a chunk that would come whole has a delta that might lead to something that the host holds.
  bool wants_ancestry(const std::vector<Route>& routes) const {
    return order_.local != nullptr && !where_->has_ancestry &&
           std::ranges::any_of(routes, [&](const Route& route) {
             const Piece& first = route.pieces.front();
             return !route.pieces.back().is_delta() &&
                    std::ranges::any_of(where_->holdings.find(first.hash, first.raw_length),
                                        &Piece::is_delta);
           });
  }

  void read_ancestry() {
    const std::vector<Pack>& packs = where_->manifest->ancestry;
    auto fuller = std::make_shared<Whereabouts>(*where_);
    std::mutex mutex;
    std::vector<std::optional<PieceTable>> tables(packs.size());
    call_.together(packs.size(), net::connection_count(16), [&](const Call& branch, std::size_t i) {
      try {
        tables[i] = PieceTable::fetch(branch, backend_, packs[i]);
      } catch (const CorruptError& error) {
        const std::lock_guard lock(mutex);
        fuller->problem = error.what();
        fuller->lacks_a_pack |= dynamic_cast<const MissingObject*>(&error) != nullptr;
      }
    });
    for (std::optional<PieceTable>& table : tables) {
      if (table) fuller->holdings.add(std::move(*table));
    }
    fuller->has_ancestry = true;
    where_ = fuller;
    if (fuller->problem.empty()) *model_.whereabouts_.lock() = where_;
  }

  /// False if the model has not been moved.
  bool follow_gc() {
    Located located = where_->located;
    if (++moves_ > most_moves || !model_.client_.relocate(call_, located)) return false;
    where_ = model_.find(call_, std::move(located));
    tables_searched_ = 0;
    rounds_ = 0;
    return true;
  }

  void give_up_all_but(std::size_t routed) {
    for (; left_.size() > routed; left_.pop_back()) {
      const auto known = causes_.find(left_.back());
      std::string cause = known != causes_.end() ? known->second : where_->problem;
      if (cause.empty()) {
        cause = cat(
            quote(manifest().catalog.description.origin), " is damaged: it gives no way to make the chunk ",
            manifest().hashes[order_.chunks[left_.back()]].hex(), " within the limits of depth and size");
      }
      if (!order_.on_damage)
        throw CorruptError(cat("cannot read ", quote(where_->located.version.ref()), ": ", cause));
      order_.on_damage(left_.back(), cause);
    }
  }

  void run_round(const std::vector<Route>& routes) {
    ++rounds_;
    std::uint64_t bytes = 0;
    for (const Route& route : routes) {
      for (const Piece& piece : route.pieces) bytes += piece.length;
    }
    call_.expect(bytes);
    const std::vector<Arrival> arrivals = download(
        call_, backend_, routes, order_.local,
        [&](std::size_t i, std::span<const std::byte> chunk) { return order_.take(left_[i], chunk); });

    std::vector<std::size_t> failed;
    std::vector<Key> missing;
    for (std::size_t i = 0; i < routes.size(); ++i) {
      const Piece& piece = routes[i].pieces[arrivals[i].piece];
      const Arrival::Outcome outcome = arrivals[i].outcome;
      for (const Piece& used : routes[i].pieces) {
        if (outcome != Arrival::Outcome::missing_pack) moved_ += used.length;
        if (outcome == Arrival::Outcome::taken && order_.on_piece) order_.on_piece(used);
      }
      if (outcome == Arrival::Outcome::taken) continue;
      failed.push_back(left_[i]);
      if (outcome == Arrival::Outcome::wrong_base) {
        held_[routes[i].pieces.back().base.digest] = false;
      } else if (outcome == Arrival::Outcome::missing_pack) {
        missing.push_back(piece.pack);
        causes_[left_[i]] = describe_fault(backend_, piece, PieceReader::Fault::missing_pack);
      } else {
        strikes_[piece.place()] += outcome == Arrival::Outcome::wrong_chunk ? most_strikes : 1;
        causes_[left_[i]] = describe_fault(backend_, piece, PieceReader::Fault::damaged);
      }
    }
    left_ = std::move(failed);
    if (!missing.empty() && !follow_gc()) lost_packs_.insert(missing.begin(), missing.end());
  }

  const RemoteManifest& manifest() const { return model_.manifest(); }

  const RemoteModel& model_;
  const Call& call_;
  const ChunkOrder& order_;
  Backend& backend_;
  std::shared_ptr<const Whereabouts> where_;
  /// Positions in the order.
  std::vector<std::size_t> left_;
  std::unordered_map<std::size_t, std::string> causes_;
  std::unordered_map<Digest, bool> held_;
  std::size_t tables_searched_ = 0;
  std::map<Piece::Place, int> strikes_;
  std::unordered_set<Key> lost_packs_;
  int rounds_ = 0;
  int moves_ = 0;
  std::uint64_t moved_ = 0;
};

RemoteModel::RemoteModel(const Call& call, Client& client, Located located) : client_(client) {
  manifest_ = find(call, std::move(located))->manifest;
}

std::shared_ptr<const RemoteModel::Whereabouts> RemoteModel::find(const Call& call, Located located) const {
  auto found = std::make_shared<Whereabouts>();
  found->manifest = client_.manifest(call, located);
  found->located = std::move(located);
  found->holdings.add(found->manifest->pieces);
  *whereabouts_.lock() = found;
  return found;
}

std::uint64_t RemoteModel::fetch(const Call& call, const ChunkOrder& order) const {
  return Fetch(*this, call, order).run();
}

}  // namespace mstore::remote
