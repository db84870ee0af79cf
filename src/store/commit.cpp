#include "store/commit.hpp"

#include <algorithm>

#include "arena/chunk_writer.hpp"
#include "base/text.hpp"
#include "store/open_segments.hpp"
#include "store/snapshot.hpp"

namespace mstore {
namespace {

void keep_sound_places(const StoreDirectory& store, const Catalog& catalog, const Placement& existing,
                       Placement& placement) {
  OpenSegments segments(store);
  const std::vector<ChunkShape> shapes = catalog.shapes();
  const auto read_sound = [&](const Location& place, std::size_t number, std::vector<std::byte>& out) {
    out.assign(shapes[number].length(), std::byte{0});
    if (place.zero()) return is_zero_chunk(catalog.digests[number], out.size());
    return segments.get(place.segment)->read_sound(place.offset, catalog.digests[number], out);
  };
  std::vector<std::byte> theirs;
  std::vector<std::byte> ours;
  for (std::size_t i = 0; i < placement.size(); ++i) {
    if (placement[i] == existing[i]) continue;
    store.context().report({"comparing"});
    const bool theirs_sound = read_sound(existing[i], i, theirs);
    const bool ours_sound = read_sound(placement[i], i, ours);
    if (theirs_sound && ours_sound && theirs != ours) throw_collision(catalog.digests[i]);
    // Where neither could be read, theirs stays, unless its segment is lost for sure.
    const auto can_be_opened = [&] {
      const Segment segment = Segment::try_open(store.segment(existing[i].segment), existing[i].segment);
      return segment.holds(existing[i].offset, theirs.size());
    };
    if (theirs_sound || (!ours_sound && can_be_opened())) placement[i] = existing[i];
  }
}

}  // namespace

Placement existing_placement(const StoreDirectory& store, const Catalog& catalog) {
  try {
    const std::optional<Manifest> manifest = read_manifest(store, catalog.id);
    if (!manifest) return {};
    if (std::ranges::equal(manifest->digests(), catalog.digests)) return manifest->placement();
    manifest->catalog().check_id();
  } catch (const CorruptError&) {
    return {};
  }
  throw ConflictError(cat("another model in ", quote(store.root()), " has the id ", catalog.id.hex(),
                          ", which one of them was made to have; nothing was saved"));
}

void commit_model(ChangeLock& lock, const Catalog& catalog, Placement placement) {
  const StoreDirectory& store = lock.store();
  // Even with no new segment: an old one may be another writer's, and not synced yet.
  store.file_system().sync_directory(store.arena());
  {
    const ModelLock model_lock(lock, catalog.id);
    const Placement existing = existing_placement(store, catalog);
    if (!existing.empty() && existing != placement) keep_sound_places(store, catalog, existing, placement);
    write_manifest(store, catalog, placement);
  }
  store.file_system().sync_directory(store.manifests());
}

HistoryUpdate::HistoryUpdate(ChangeLock& lock, const std::string& name)
    : lock_(lock), name_lock_(lock, name), history_(History::read(lock.store(), name)) {
  if (history_.is_new()) lock.store().sync_root();
}

void HistoryUpdate::require_present(std::span<const Commit> commits) const {
  const StoreDirectory& store = lock_.store();
  for (const Commit& commit : commits) {
    const std::shared_ptr<const StoredModel> model = open_by_id(store, commit.id, true);
    if (model && model->lost_segment() == nullptr) continue;
    throw ConflictError(cat("files that ", quote(history_.name()), " needs were deleted from ",
                            quote(store.root()),
                            " before it was committed; nothing was saved, so try again"));
  }
}

void HistoryUpdate::write(std::span<const Commit> added) {
  lock_.renew();
  require_present(added);
  if (!name_lock_.is_intact()) {
    throw ConflictError(cat("the lock on ", quote(history_.name()), " was deleted from ",
                            quote(lock_.store().locks()),
                            " while it was held; nothing was changed, so try again"));
  }
  // It keeps the old file open, to go back to.
  std::optional<History> before;
  if (!added.empty()) before = History::read(lock_.store(), history_.name());
  history_.write();
  if (!lock_.renew() || added.empty()) return;
  try {
    require_present(added);
  } catch (const ConflictError&) {
    before->reserve_numbers(history_.counter());
    before->write();
    throw;
  }
}

std::int64_t commit_time() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace mstore
