#include "store/upkeep/relocation.hpp"

#include <algorithm>
#include <set>

#include "arena/budget.hpp"
#include "base/report.hpp"
#include "os/file_system.hpp"
#include "store/snapshot.hpp"

namespace mstore {
namespace {

/// Every place of each live chunk that has several, dead places included.
std::vector<std::vector<Location>> find_duplicates(const StoreDirectory& store, const Census& census) {
  std::unordered_map<Digest, std::vector<Location>> places;
  for (const auto& [location, chunk] : census.live) places[chunk.digest].push_back(location);
  for (const auto& [id, tally] : census.segments) {
    if (!tally.table_sound || tally.dead_bytes() == 0) continue;
    for (const SegmentChunk& chunk : Segment::open(store.segment(id), id).read_table()) {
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

struct Relocated {
  Placement placement;
  std::size_t run_breaks = 0;
  std::size_t moved = 0;
  std::uint64_t bytes = 0;
};

Relocated relocate(const Manifest& manifest, const Moves& moves, bool forced_only) {
  Relocated result;
  std::optional<std::uint32_t> current;
  Location run_end;
  manifest.for_each_chunk([&](std::uint32_t storage, const ChunkRecord& chunk) {
    Location location;
    if (chunk.zero()) {
      result.placement.add_zero();
    } else {
      location = manifest.location(chunk);
      if (const auto move = moves.find(location);
          move != moves.end() && (move->second.forced || !forced_only)) {
        location = move->second.to;
        ++result.moved;
      }
      result.placement.add(chunk.digest, location);
    }
    if (std::exchange(current, storage) == storage && location != run_end) ++result.run_breaks;
    run_end = {location.segment, chunk.zero() ? 0 : location.offset + chunk.length};
    result.bytes += chunk.length;
  });
  return result;
}

}  // namespace

Moves plan_merges(const StoreDirectory& store, const Census& census) {
  Merger merger(store, census);
  for (std::vector<Location>& places : find_duplicates(store, census)) {
    merger.merge(std::move(places));
    report_progress({"comparing duplicates"});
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
    const Relocated least = relocate(*manifest, moves, true);
    const Relocated most = relocate(*manifest, moves, false);
    const bool affordable = most.run_breaks <= std::max(least.run_breaks, budget::runs) &&
                            most.placement.segments.size() <=
                                std::max(least.placement.segments.size(), budget::segments(0, most.bytes));
    const Relocated& chosen = affordable ? most : least;
    if (chosen.moved == 0) continue;
    // The new places lie in a segment that gc has just made, or perhaps in a killed writer's.
    if (!changed) store.file_system().sync_directory(store.arena());
    write_manifest(store, id, manifest->description(), chosen.placement);
    changed = true;
    report_progress({"replacing manifests"});
  }
  if (changed) store.file_system().sync_directory(store.manifests());
  return changed;
}

}  // namespace mstore
