#include "remote/remote_model.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <set>

#include "base/text.hpp"

namespace mstore::remote {

/// The chunks of an order from `first` up to `end`, in rounds. Each plans routes for those that are left,
/// round what has failed so far.
class RemoteModel::Fetch {
 public:
  Fetch(const RemoteModel& model, const Call& call, const ChunkOrder& order, std::size_t first,
        std::size_t end, std::uint64_t& guessed)
      : model_(model),
        call_(call),
        order_(order),
        backend_(model.client_.backend()),
        first_(first),
        end_(end),
        guessed_(guessed),
        where_(*model.whereabouts_.lock()),
        left_(end - first) {
    std::iota(left_.begin(), left_.end(), first);
  }

  std::uint64_t run() {
    while (!left_.empty()) {
      look_for_bases();
      std::vector<Route> routes = plan();
      if (const std::vector<std::size_t> wanted = ancestors_wanted(routes); !wanted.empty()) {
        read_ancestors(wanted);
        continue;
      }
      if (where_->lacks_a_pack && routes.size() < left_.size() && follow_gc()) continue;
      give_up_all_but(routes.size());
      run_round(routes);
    }
    return moved_;
  }

 private:
  static constexpr int most_rounds = 8;
  static constexpr std::uint64_t most_table_bytes = 32 << 20;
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
    const auto is_shunned = [&](const Piece& piece) {
      const auto found = strikes_.find(piece.place());
      return lost_packs_.contains(piece.pack) || (found != strikes_.end() && found->second >= most_strikes);
    };
    const RouteRules from_the_host{[&](const ChunkName& base) { return is_held(base); }, is_shunned};
    const RouteRules from_nothing{nullptr, is_shunned};
    std::ranges::sort(left_);
    std::vector<Route> routes;
    std::vector<std::size_t> routed;
    std::vector<std::size_t> unrouted;
    for (const std::size_t position : left_) {
      const std::size_t number = order_.chunks[position];
      std::optional<Route> route;
      // Where the host's bases keep proving wrong, the rest of them are not tried one by one.
      const bool trusts_the_host =
          !wrong_bases_.contains(position) || wrong_bases_.at(position) < most_strikes;
      if (rounds_ < most_rounds) {
        route = cheapest_route(where_->holdings, manifest().hashes[number], manifest().lengths[number],
                               trusts_the_host ? from_the_host : from_nothing);
      }
      (route ? routed : unrouted).push_back(position);
      if (route) routes.push_back(std::move(*route));
      if (position % 1024 == 1023) call_.report();
    }
    left_ = std::move(routed);
    left_.insert(left_.end(), unrouted.begin(), unrouted.end());
    return routes;
  }

  /// Those that may help a chunk that has no route, or one that would come whole to a host that follows.
  std::vector<std::size_t> ancestors_wanted(const std::vector<Route>& routes) const {
    const std::vector<Ancestor>& ancestry = where_->manifest->ancestry;
    if (where_->ancestors.size() == ancestry.size()) return {};
    std::set<std::size_t> unrouted;
    std::set<std::size_t> improvable;
    for (std::size_t i = 0; i < left_.size(); ++i) {
      const std::size_t number = order_.chunks[left_[i]];
      if (i >= routes.size()) unrouted.insert(number);
      if (i < routes.size() && (!order_.follows || routes[i].pieces.back().is_delta())) continue;
      const std::vector<Piece> own =
          where_->holdings.find(manifest().hashes[number], manifest().lengths[number]);
      if (order_.follows && std::ranges::any_of(own, &Piece::is_delta)) improvable.insert(number);
    }
    const auto serving = [&](const std::set<std::size_t>& numbers, bool only_needed) {
      std::vector<std::size_t> found;
      for (std::size_t i = 0; i < ancestry.size(); ++i) {
        const auto number = numbers.lower_bound(ancestry[i].first);
        if (number != numbers.end() && *number <= ancestry[i].last && !where_->ancestors.contains(i) &&
            (!only_needed || ancestry[i].needed != 0))
          found.push_back(i);
      }
      return found;
    };
    // The others are for hosts that follow, and for a way round damage.
    std::vector<std::size_t> wanted = serving(unrouted, true);
    if (wanted.empty()) wanted = serving(unrouted, false);
    return wanted.empty() ? serving(improvable, false) : wanted;
  }

  void read_ancestors(const std::vector<std::size_t>& wanted) {
    const RemoteManifest& latest = *where_->manifest;
    auto fuller = std::make_shared<Whereabouts>(Whereabouts{
        where_->located, where_->manifest, {}, where_->ancestors, where_->problem, where_->lacks_a_pack});
    // The tables of a large model's chains would not fit in memory together.
    std::uint64_t held_bytes = 0;
    for (const auto& known : fuller->ancestors)
      held_bytes += latest.pieces.packs()[latest.ancestry[known.first].pack].table_size();
    const auto [lowest, highest] = std::ranges::minmax(order_.chunks.subspan(first_, end_ - first_));
    std::erase_if(fuller->ancestors, [&, lowest = lowest, highest = highest](const auto& known) {
      const Ancestor& ancestor = latest.ancestry[known.first];
      return held_bytes > most_table_bytes && (ancestor.last < lowest || ancestor.first > highest);
    });
    std::mutex mutex;
    std::vector<std::optional<PieceTable>> tables(wanted.size());
    call_.together(wanted.size(), net::connection_count(16), [&](const Call& branch, std::size_t i) {
      try {
        tables[i] =
            PieceTable::fetch(branch, backend_, latest.pieces.packs()[latest.ancestry[wanted[i]].pack]);
      } catch (const CorruptError& error) {
        const std::lock_guard lock(mutex);
        fuller->problem = error.what();
        fuller->lacks_a_pack |= dynamic_cast<const MissingObject*>(&error) != nullptr;
      }
    });
    for (std::size_t i = 0; i < wanted.size(); ++i) fuller->ancestors[wanted[i]] = std::move(tables[i]);
    fuller->holdings.add(latest.pieces);
    for (const auto& known : fuller->ancestors) {
      if (const std::optional<PieceTable>& table = known.second) fuller->holdings.add(*table);
      call_.report();
    }
    tables_searched_ = 0;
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
    if (rounds_ == 1) {
      const std::uint64_t to_come = bytes / (end_ - first_) * (order_.chunks.size() - end_);
      call_.expect(to_come - std::exchange(guessed_, to_come));
    }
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
        ++wrong_bases_[left_[i]];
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
  const std::size_t first_;
  const std::size_t end_;
  /// What the call's progress expects of the chunks past `end_`.
  std::uint64_t& guessed_;
  std::shared_ptr<const Whereabouts> where_;
  /// Positions in the order.
  std::vector<std::size_t> left_;
  std::unordered_map<std::size_t, std::string> causes_;
  std::unordered_map<std::size_t, int> wrong_bases_;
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
  // Routes take memory for each piece, so deep ones are planned a window at a time.
  constexpr std::size_t most_pieces = 1 << 18;
  const std::size_t window = most_pieces / std::min(deepest_route, 1 + manifest_->ancestry.size());
  std::uint64_t moved = 0;
  std::uint64_t guessed = 0;
  for (std::size_t first = 0; first < order.chunks.size(); first += window)
    moved += Fetch(*this, call, order, first, std::min(first + window, order.chunks.size()), guessed).run();
  return moved;
}

}  // namespace mstore::remote
