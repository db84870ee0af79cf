#include "store/snapshot.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace mstore {
namespace {

Manifest parse(const os::File& file, const Digest& id, bool may_map) {
  Manifest manifest(file, read_header(file, magic::manifest, id.low), may_map);
  if (manifest.id() != id) throw_damaged(file.path(), "it holds another model's manifest");
  return manifest;
}

}  // namespace

std::optional<Manifest> read_manifest(const StoreDirectory& store, const Digest& id) {
  const std::optional<os::File> file = os::File::open_if_present(store.manifest(id));
  if (!file) return {};
  return parse(*file, id, true);
}

void write_manifest(const StoreDirectory& store, const Catalog& catalog, const Placement& placement) {
  os::StagedFile staged = store.stage(store.manifest(catalog.id));
  ContainerWriter(staged, true)
      .finish(magic::manifest, finished_bytes(encode_manifest(catalog, placement)), catalog.id.low);
  staged.sync();
  staged.publish();
}

void throw_missing_manifest(const StoreDirectory& store, const Digest& id) {
  throw CorruptError(
      cat(quote(store.manifest(id)), " is missing; restore it from a copy, or save the model again"));
}

Placement places_in(const StoreDirectory& store, const std::optional<Digest>& other,
                    std::span<const ChunkShape> shapes, std::span<const Digest> digests) {
  Placement places(digests.size());
  try {
    const std::optional<Manifest> manifest = other ? read_manifest(store, *other) : std::nullopt;
    const Placement theirs = manifest ? manifest->placement() : Placement();
    for (std::size_t i = 0; i < std::min(places.size(), theirs.size()); ++i) {
      if (manifest->digests()[i] == digests[i] && theirs[i].suits(shapes[i])) places[i] = theirs[i];
    }
  } catch (const CorruptError&) {
    // It is only a hint.
  }
  return places;
}

std::shared_ptr<const StoredModel> open_by_id(const StoreDirectory& store, const Digest& id, bool may_map,
                                              const std::string& title) {
  while (const std::optional<os::File> file = os::File::open_if_present(store.manifest(id))) {
    Manifest manifest = parse(*file, id, may_map);
    manifest.set_title(title);
    std::vector<Segment> segments;
    for (const Digest& segment : manifest.segments())
      segments.emplace_back(Segment::try_open(store.segment(segment), segment)).spare_descriptor(may_map);
    if (!std::ranges::all_of(segments, &std::string::empty, &Segment::problem)) {
      // gc replaces a manifest before it removes the segments, and our descriptor pins the old inode.
      const std::optional<os::Status> current = os::status(file->path());
      if (!current || !current->same_file(file->status())) continue;
    }
    return std::make_shared<StoredModel>(std::move(manifest), std::move(segments), store.arena());
  }
  return nullptr;
}

Snapshot open_snapshot(const StoreDirectory& store, const std::string& ref, bool may_map) {
  const ParsedRef parsed = parse_ref(ref);
  store.require();
  // gc removes a manifest only after its versions, so one that is still named afterwards has been lost.
  for (std::uint64_t tried = 0;;) {
    History history = History::read(store, parsed.name);
    const Commit commit = history.find(parsed);
    if (commit.number == tried) throw_missing_manifest(store, commit.id);
    tried = commit.number;
    Version version = history.version(commit);
    std::shared_ptr<const StoredModel> model = open_by_id(store, commit.id, may_map, version.ref());
    if (!model) continue;
    const Segment* lost = model->lost_segment();
    if (lost == nullptr) return {std::move(version), std::move(model)};
    // The version may have been removed since, leaving its manifest to outlive its segments.
    if (History::read(store, parsed.name).find(parsed).number == tried) throw CorruptError(lost->problem());
  }
}

}  // namespace mstore
