#include "store/seal.hpp"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "base/text.hpp"
#include "model/model_id.hpp"
#include "store/hints.hpp"
#include "store/snapshot.hpp"

namespace mstore {
namespace {

std::string seals_folder(const StoreDirectory& store) {
  return store.hashes() + "/seals";
}

std::optional<Digest> hinted_id(const StoreDirectory& store, const std::string& seal) {
  return Digest::parse(read_hint(cat(seals_folder(store), "/", seal)).value_or(""));
}

}  // namespace

void read_chunk(const StoredModel& model, const ChunkRecord& chunk, std::span<std::byte> out) {
  if (chunk.zero() || !model.segments()[chunk.segment].read_sound(chunk.offset, chunk.digest, out))
    throw CorruptError(model.damage_to(chunk));
}

Sha256 seal_of(const StoreDirectory& store, const StoredModel& model, ChunkHashes& hashes) {
  const Catalog& catalog = model.manifest().catalog();
  const std::vector<ChunkShape> shapes = catalog.shapes();
  std::vector<Sha256> all(shapes.size(), zero_hash);
  std::vector<std::size_t> unknown;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const ChunkRecord chunk = model.chunk(i, shapes[i]);
    if (chunk.zero() && is_zero_chunk(chunk.digest, chunk.length)) continue;
    if (const std::optional<Sha256> known = hashes.find(model.manifest().location(chunk), chunk.length)) {
      all[i] = *known;
    } else {
      total += shapes[unknown.emplace_back(i)].length();
    }
  }
  std::atomic<std::uint64_t> done = 0;
  store.context().parallel_for(unknown.size(), total, [&](std::size_t i) {
    const ChunkRecord chunk = model.chunk(unknown[i], shapes[unknown[i]]);
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(chunk.length);
    read_chunk(model, chunk, {memory.get(), chunk.length});
    all[unknown[i]] = Sha256::of({memory.get(), chunk.length});
    hashes.add(model.manifest().location(chunk), chunk.length, all[unknown[i]]);
    const std::uint64_t before = done.fetch_add(chunk.length);
    if (before / chunk_size != (before + chunk.length) / chunk_size)
      store.context().report({"hashing", before, total});
  });
  hashes.save();
  const Sha256 seal = model_seal(catalog.description, catalog.digests, all);
  note_seal(store, seal, catalog.id);
  return seal;
}

void note_seal(const StoreDirectory& store, const Sha256& seal, const Digest& id) {
  if (hinted_id(store, seal.hex()) != id)
    write_hint(store, cat(seals_folder(store), "/", seal.hex()), bytes_of(id.hex()));
}

std::optional<Commit> find_sealed(const StoreDirectory& store, std::span<const Commit> commits,
                                  const Sha256& seal) {
  // A seal covers all that an id does, so no other id can have it.
  const std::optional<Digest> hinted = hinted_id(store, seal.hex());
  ChunkHashes hashes(store);
  std::unordered_set<Digest> tried;
  std::exception_ptr damage;
  for (auto commit = commits.rbegin(); commit != commits.rend(); ++commit) {
    if ((hinted && commit->id != *hinted) || !tried.insert(commit->id).second) continue;
    try {
      const std::shared_ptr<const StoredModel> model = open_by_id(store, commit->id, true);
      if (model && seal_of(store, *model, hashes) == seal) return *commit;
    } catch (const CorruptError&) {
      // It matters only if no other version is the one.
      damage = std::current_exception();
    }
  }
  if (damage) std::rethrow_exception(damage);
  return {};
}

void sweep_seals(const StoreDirectory& store) {
  for (const std::string& name : list_hints(seals_folder(store))) {
    const std::optional<Digest> id = hinted_id(store, name);
    if (!id || !os::status(store.manifest(*id)))
      store.file_system().remove_quietly(cat(seals_folder(store), "/", name));
  }
}

}  // namespace mstore
