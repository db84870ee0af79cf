#include "store/upkeep/relocation.hpp"

#include <algorithm>
#include <set>

#include "arena/budget.hpp"
#include "store/snapshot.hpp"

namespace mstore {
namespace {

/// Every place of each live chunk that has several, dead places included.
std::vector<std::vector<Location>> find_duplicates(const StoreDirectory& store, const Census& census) {
  std::unordered_map<Digest, std::vector<Location>> places;
  for (const auto& [location, chunk] : census.live) places[chunk.digest].push_back(location);
  for (const auto& [id, tally] : census.segments) {
    if (!tally.table_sound || tally.dead_bytes() == 0) continue;
    // In a dry run, a gc may have removed it since.
    const Segment segment = Segment::try_open(store.segment(id), id);
    if (!segment.problem().empty()) continue;
    for (const SegmentChunk& chunk : segment.read_table()) {
      const auto found = places.find(chunk.digest);
      if (found != places.end() && !census.live.contains({id, chunk.offset}))
        found->second.push_back({id, chunk.offset});
    }
  }
  std::vector<std::vector<Location>> duplicates;
  for (auto& place : places) {
    if (place.second.size() > 1) duplicates.push_back(std::move(place.second));
  }
  // In file order, for the disk's sake.
  std::ranges::sort(duplicates);
  return duplicates;
}

class Merger {
 public:
  Merger(const StoreDirectory& store, const Census& census) : store_(store), census_(census) {}

  /// The first of `places` is live.
  void merge(std::vector<Location> places) {
    const Census::Chunk chunk = census_.live.at(places[0]);
    std::ranges::sort(places, std::greater(), [&](const Location& place) {
      const bool live = census_.live.contains(place);
      return std::tuple(live, live && census_.live.at(place).mappable, place.offset % mappable_alignment == 0,
                        census_.segments.at(place.segment).live_bytes, place);
    });
    std::vector<std::byte> best(chunk.length);
    const auto keeper =
        std::ranges::find_if(places, [&](const Location& place) { return read(place, chunk.digest, best); });
    if (keeper == places.end()) return;
    std::vector<std::byte> other(chunk.length);
    for (const Location& place : places) {
      const auto live = census_.live.find(place);
      if (place == *keeper || live == census_.live.end()) continue;
      const bool damaged = !read(place, chunk.digest, other);
      if (!damaged && other != best) continue;
      if (!live->second.mappable || keeper->offset % mappable_alignment == 0) {
        moves[place] = {*keeper, damaged};
        continue;
      }
      for (const Location& spare : places) {
        if (damaged && spare.offset % mappable_alignment == 0 && read(spare, chunk.digest, other))
          moves[place] = {spare, true};
      }
    }
  }

  Moves moves;

 private:
  bool read(const Location& place, const Digest& digest, std::span<std::byte> out) {
    if (!open_.contains(place.segment)) {
      if (open_.size() >= 64) open_.clear();
      open_.emplace(place.segment, Segment::try_open(store_.segment(place.segment), place.segment));
    }
    return open_.at(place.segment).read_sound(place.offset, digest, out);
  }

  const StoreDirectory& store_;
  const Census& census_;
  std::map<Digest, Segment> open_;
};

Placement relocate(Placement places, const Moves& moves, bool forced_only) {
  for (Location& place : places) {
    const auto move = moves.find(place);
    if (move != moves.end() && (move->second.forced || !forced_only)) place = move->second.to;
  }
  return places;
}

}  // namespace

Moves plan_merges(const StoreDirectory& store, const Census& census) {
  Merger merger(store, census);
  for (std::vector<Location>& places : find_duplicates(store, census)) {
    merger.merge(std::move(places));
    store.context().report({"comparing duplicates"});
  }
  return std::move(merger.moves);
}

bool apply_moves(const StoreDirectory& store, const Census& census, const Moves& moves) {
  std::set<Digest> segments;
  for (const auto& move : moves) segments.insert(move.first.segment);
  std::set<Digest> models;
  for (const Digest& segment : segments) {
    models.insert(census.segments.at(segment).models.begin(), census.segments.at(segment).models.end());
  }

  bool changed = false;
  for (const Digest& id : models) {
    const std::optional<Manifest> manifest = read_manifest(store, id);
    if (!manifest) throw_missing_manifest(store, id);
    const Placement old = manifest->placement();
    const Placement least = relocate(old, moves, true);
    const Placement most = relocate(old, moves, false);
    const std::vector<ChunkShape> shapes = manifest->catalog().shapes();
    const auto needed = budget::Spread::of(shapes, least, store.context().environment());
    const auto wanted = budget::Spread::of(shapes, most, store.context().environment());
    const bool affordable = wanted.run_breaks <= std::max(needed.run_breaks, needed.allowed_run_breaks) &&
                            wanted.segments <= std::max(needed.segments, needed.allowed_segments);
    const Placement& chosen = affordable ? most : least;
    if (chosen == old) continue;
    // The new places lie in a segment that gc has just made, or perhaps in a killed writer's.
    if (!changed) store.file_system().sync_directory(store.arena());
    write_manifest(store, manifest->catalog(), chosen);
    changed = true;
    store.context().report({"replacing manifests"});
  }
  if (changed) store.file_system().sync_directory(store.manifests());
  return changed;
}

}  // namespace mstore
