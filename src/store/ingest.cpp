#include "store/ingest.hpp"

namespace mstore {

Ingest::Ingest(const StoreDirectory& store)
    : segment_size_(store.context().segment_size()),
      index_(store),
      old_(store),
      finished_(store),
      chunks_(*this, store.context()) {}

Location Ingest::append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                        bool lent, std::uint64_t more) {
  if (current_ && segment_is_full(current_->body().size(), bytes.size() + more, segment_size_))
    close_segment();
  if (!current_) {
    const Digest id = Digest::random();
    current_ = std::make_unique<SegmentWriter>(id, finished_.stage(id));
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

const PlacedChunks& Ingest::finish() {
  chunks_.fit_budgets();
  close_segment();
  finished_.sync();
  return chunks_.placed();
}

}  // namespace mstore
