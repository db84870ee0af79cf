#include "transfer/transfer.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "store/commit.hpp"
#include "store/snapshot.hpp"
#include "transfer/planned_ingest.hpp"

namespace mstore {
namespace {

using Held = std::vector<std::optional<Location>>;

/// The chunks that the store has, and that a plan stores again.
class OwnChunks final : public ReadingSource {
 public:
  OwnChunks(OpenSegments& segments, const Held& held) : segments_(segments), held_(held) {}

  std::string damage_to(const WantedChunk& chunk) const override {
    return cat(quote(segments_.get(held_[chunk.number]->segment)->path()),
               " changed while it was read; try again");
  }

 private:
  void read(const WantedChunk& chunk, std::span<std::byte> out) override {
    const Location& place = *held_[chunk.number];
    if (place.zero()) return void(std::ranges::fill(out, std::byte{0}));
    segments_.get(place.segment)->read(place.offset, out);
  }

  OpenSegments& segments_;
  const Held& held_;
};

}  // namespace

Transfer::Receipt Transfer::receive(const Catalog& catalog, ChunkSource& source,
                                    const std::optional<Digest>& previous, const Proof& proof) {
  const StoreDirectory& store = lock_.store();
  catalog.check_id();
  const bool from_afar = !proof.hashes.empty();
  if (from_afar) adopt_leftovers(lock_, catalog);
  const Placement existing = existing_placement(store, catalog);
  const Held held = held_.find(
      catalog, existing.empty() ? places_in(store, previous, catalog.shapes(), catalog.digests) : existing,
      proof);
  if (!existing.empty() && std::ranges::equal(held, existing)) {
    // The manifest may be that of a writer who was killed before this sync.
    store.file_system().sync_directory(store.manifests());
    return {};
  }

  const Plan plan = Plan::make(catalog, held, store.context().environment());
  std::optional<LastingStage> lasting;
  if (from_afar) {
    // A held chunk that was taken on trust is about to be copied, and if it has rotted it must be fetched.
    std::vector<std::size_t> written;
    for (const Plan::NewSegment& segment : plan.segments)
      written.insert(written.end(), segment.numbers.begin(), segment.numbers.end());
    if (!held_.confirm(catalog, held, written, proof)) return receive(catalog, source, previous, proof);
    lasting.emplace(store);
  }
  const auto on_progress = [&](std::uint64_t done) {
    if (!from_afar) store.context().report({"saving", done, plan.new_bytes});
  };
  PlannedIngest ingest(store, plan, on_progress, lasting ? &*lasting : nullptr);
  Receipt receipt{.bytes_added = plan.new_bytes};
  std::vector<WantedChunk> missing;
  std::vector<WantedChunk> stored_again;
  for (const WantedChunk& chunk : ingest.needed()) {
    (held[chunk.number] ? stored_again : missing).push_back(chunk);
    if (!held[chunk.number]) receipt.moved_bytes += chunk.length;
  }
  OwnChunks own(held_.segments(), held);
  ingest.fill(source, missing);
  ingest.fill(own, stored_again);

  std::future<void> indexing = ingest.segments().publish(held_.index());
  commit_model(lock_, catalog, plan.placement);
  indexing.get();
  held_.add(plan, proof);
  return receipt;
}

}  // namespace mstore
