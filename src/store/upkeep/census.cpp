#include "store/upkeep/census.hpp"

#include <algorithm>
#include <set>

#include "store/snapshot.hpp"

namespace mstore {
namespace {

void count_model(Census& census, const Manifest& manifest, std::uint32_t user) {
  if (census.models.emplace(manifest.id(), manifest.description().logical_bytes()).second) {
    for (const Digest& segment : manifest.segments())
      census.segments[segment].models.push_back(manifest.id());
  }
  manifest.for_each_chunk([&](std::uint32_t, const ChunkRecord& record) {
    if (record.zero()) return;
    const Location location = manifest.location(record);
    const auto [found, fresh] =
        census.live.try_emplace(location, Census::Chunk{record.digest, record.length, user});
    if (fresh) census.segments[location.segment].live_bytes += record.length;
    if (found->second.user != user) found->second.user = Census::several;
    found->second.mappable |= record.mappable;
  });
}

void count_name(Census& census, const StoreDirectory& store, const Digest& hash) {
  History history = History::read(store, hash);
  if (history.size() == 0) return;
  const auto user = static_cast<std::uint32_t>(census.names.size());
  Census::Name& name = census.names.emplace_back(Census::Name{history.name()});
  std::set<Digest> counted;
  for (const Commit& commit : history.commits()) {
    if (!counted.contains(commit.id)) {
      const std::optional<Manifest> manifest = read_manifest(store, commit.id);
      if (!manifest && !History::read(store, hash).numbered(commit.number)) continue;
      if (!manifest) throw_missing_manifest(store, commit.id);
      count_model(census, *manifest, user);
      counted.insert(commit.id);
      store.context().report({"reading manifests"});
    }
    ++name.versions;
    add_saturating(name.logical_bytes, census.models[commit.id]);
  }
}

void count_segment(Census& census, const StoreDirectory& store, const Digest& id) {
  const std::optional<os::Status> status = os::status(store.segment(id));
  if (!status) return;
  Census::Tally& tally = census.segments[id];
  tally.present = true;
  tally.file_size = status->size;
  try {
    const Segment segment = Segment::open(store.segment(id), id);
    tally.readable = true;
    for (const SegmentChunk& chunk : segment.read_table()) tally.chunk_bytes += chunk.length;
    tally.table_sound = true;
  } catch (const CorruptError&) {
    tally.chunk_bytes = tally.file_size;
  }
}

}  // namespace

Census Census::take(const StoreDirectory& store) {
  Census census;
  for (const Digest& hash : store.name_hashes()) count_name(census, store, hash);
  for (const Digest& id : store.segment_ids()) count_segment(census, store, id);
  return census;
}

std::uint64_t Census::dead_bytes() const {
  std::uint64_t total = 0;
  for (const auto& segment : segments) total += segment.second.dead_bytes();
  return total;
}

}  // namespace mstore
