#include "store/ingest.hpp"

#include "store/snapshot.hpp"

namespace mstore {

Ingest::Ingest(const StoreDirectory& store, bool direct)
    : store_(store),
      direct_(direct),
      index_(store),
      old_(store),
      finished_(store, direct),
      chunks_(*this, store.context(), direct) {}

Location Ingest::append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                        bool lent, std::uint64_t more) {
  if (current_ &&
      segment_is_full(current_->body().size(), bytes.size() + more, store_.context().segment_size()))
    close_segment();
  if (!current_) {
    const Digest id = Digest::random();
    current_ = std::make_unique<SegmentWriter>(id, finished_.stage(id));
    if (direct_) current_->body().bypass_cache();
  }
  current_->body().expect(bytes.size() + more);
  return {current_->id(), current_->append(digest, bytes, alignment, lent)};
}

void Ingest::close_segment() {
  if (current_) finished_.add(current_->finish());
  current_.reset();
}

void Ingest::settle() {
  if (current_) current_->body().settle();
}

bool Ingest::is_own(const Digest& segment) const {
  return (current_ && current_->id() == segment) || finished_.contains(segment);
}

void Ingest::read_back(const Location& location, std::span<std::byte> out) {
  if (finished_.contains(location.segment)) return finished_.read(location, out);
  current_->body().read(location.offset, out);
}

const PlacedChunks& Ingest::hand_over() {
  close_segment();
  publish().get();
  return chunks_.placed();
}

const PlacedChunks& Ingest::finish(const std::string& name) {
  const PlacedChunks& placed = chunks_.placed();
  chunks_.fit_budgets([&] {
    return places_in(store_, History::read(store_, name).newest_id(), placed.shapes, placed.digests);
  });
  close_segment();
  finished_.sync();
  return placed;
}

}  // namespace mstore
