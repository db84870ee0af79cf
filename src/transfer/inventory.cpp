#include "transfer/inventory.hpp"

#include <algorithm>

#include "arena/segment.hpp"
#include "store/checkouts.hpp"
#include "store/snapshot.hpp"

namespace mstore {
namespace {

std::uint64_t bytes_held_by(const StoreDirectory& store, const Digest& segment) {
  try {
    std::uint64_t bytes = 0;
    for (const SegmentChunk& chunk : Segment::open(store.segment(segment), segment).read_table())
      bytes += chunk.length;
    return bytes;
  } catch (const CorruptError&) {
    return os::status(store.segment(segment)).value_or(os::Status()).size;
  }
}

}  // namespace

ChunkLengths chunk_lengths(const Catalog& catalog) {
  const std::vector<ChunkShape> shapes = catalog.shapes();
  ChunkLengths lengths;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    if (!is_zero_chunk(catalog.digests[i], shapes[i].length()))
      lengths.emplace(catalog.digests[i], shapes[i].length());
  }
  return lengths;
}

Inventory::Inventory(StoreDirectory store, ChunkLengths incoming)
    : store_(std::move(store)),
      incoming_(std::move(incoming)),
      checkouts_(Checkouts(store_.checkouts(), store_.context()).sizes()) {
  for (const auto& chunk : incoming_) missing_bytes_ += chunk.second;
  for (const Digest& segment : store_.segment_ids()) segments_[segment].held = bytes_held_by(store_, segment);
  for (const Digest& hash : store_.name_hashes()) count_history(hash);
  for (auto& [id, entry] : models_) {
    entry.broken = !count_model(id, 1);
    live_bytes_ += checkouts_[id];
  }
}

void Inventory::count_history(const Digest& name_hash) {
  try {
    History history = History::read(store_, name_hash);
    for (const Commit& commit : history.commits()) models_[commit.id].names.insert(history.name());
  } catch (const CorruptError&) {
    broken_histories_.push_back(store_.history(name_hash));
  }
}

/// The manifest is read again to forget it, so that memory follows the distinct chunks alone.
bool Inventory::count_model(const Digest& id, int change) {
  store_.context().report({"reading manifests"});
  try {
    const std::optional<Manifest> manifest = read_manifest(store_, id);
    if (!manifest) return false;
    manifest->for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
      if (!chunk.zero()) count_chunk(manifest->location(chunk), chunk, change);
    });
    return true;
  } catch (const CorruptError&) {
    return false;
  }
}

void Inventory::count_chunk(const Location& place, const ChunkRecord& chunk, int change) {
  const auto is_first_or_last = [&](std::int64_t& count) {
    return (count += change) == (change > 0 ? 1 : 0);
  };
  if (!is_first_or_last(users_[place])) return;
  const auto bytes = static_cast<std::uint64_t>(std::int64_t{change} * chunk.length);
  live_bytes_ += bytes;
  segments_[place.segment].live += bytes;
  const auto wanted = incoming_.find(chunk.digest);
  if (wanted != incoming_.end() && wanted->second == chunk.length && is_first_or_last(copies_[chunk.digest]))
    missing_bytes_ -= bytes;
}

void Inventory::forget(const Digest& model) {
  if (!models_.at(model).broken) count_model(model, -1);
  live_bytes_ -= checkouts_[model];
  models_.erase(model);
}

std::uint64_t Inventory::bytes_now() const {
  std::uint64_t bytes = live_bytes();
  for (const auto& segment : segments_) bytes += segment.second.dead();
  for (const auto& [id, size] : checkouts_) bytes += models_.contains(id) ? 0 : size;
  return bytes;
}

std::uint64_t Inventory::bytes_after_gc() const {
  std::uint64_t bytes = live_bytes();
  for (const auto& segment : segments_) bytes += segment.second.left_by_gc();
  return bytes;
}

std::set<Digest> Inventory::segments_to_squeeze(std::uint64_t bytes) const {
  std::vector<std::pair<double, Digest>> by_cost;
  for (const auto& [id, space] : segments_) {
    if (space.left_by_gc() > 0)
      by_cost.emplace_back(static_cast<double>(space.live) / static_cast<double>(space.dead()), id);
  }
  std::ranges::sort(by_cost, std::greater());
  std::set<Digest> chosen;
  for (std::uint64_t left = bytes_after_gc(); left > bytes && !by_cost.empty(); by_cost.pop_back()) {
    chosen.insert(by_cost.back().second);
    left -= segments_.at(by_cost.back().second).dead();
  }
  return chosen;
}

}  // namespace mstore
