#include "transfer/planned_ingest.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace mstore {

PlannedIngest::PlannedIngest(const StoreDirectory& store, const Plan& plan,
                             std::function<void(std::uint64_t)> on_progress, const LastingStage* lasting)
    : context_(store.context()),
      plan_(plan),
      on_progress_(std::move(on_progress)),
      lasting_(lasting),
      filling_(plan.segments.size()),
      finished_(store) {
  std::unordered_map<Digest, std::size_t> positions;
  for (std::size_t segment = 0; segment < plan.segments.size(); ++segment) {
    const Plan::NewSegment& planned = plan.segments[segment];
    for (std::size_t i = 0; i < planned.chunks.size(); ++i) {
      const SegmentChunk& chunk = planned.chunks[i];
      std::size_t& position = positions.try_emplace(chunk.digest, needed_.size()).first->second;
      if (position == needed_.size() || needed_[position].length != chunk.length) {
        position = needed_.size();
        needed_.push_back({planned.numbers[i], chunk.digest, chunk.length});
      }
      targets_.emplace(needed_[position].number, Target{segment, i});
    }
  }
}

void PlannedIngest::fill(ChunkSource& source, std::span<const WantedChunk> wanted) {
  if (wanted.empty()) return;
  source_ = &source;
  wanted_ = wanted;
  arrived_ = std::vector<std::atomic<bool>>(wanted.size());
  try {
    source.fetch(wanted, *this);
  } catch (const Cancelled&) {
    keep_what_landed();
    if (!failure_) throw;
  } catch (...) {
    keep_what_landed();
    throw;
  }
  // Also if the source kept it to itself.
  if (failure_) std::rethrow_exception(failure_);
  context_.throw_if_cancelled();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!arrived_[i])
      throw CorruptError(cat("the chunk ", wanted[i].digest.hex(), " never arrived; try again"));
  }
}

void PlannedIngest::keep_what_landed() noexcept {
  try {
    for (const Filling& filling : filling_) {
      if (lasting_ != nullptr && filling.writer) filling.writer->flush();
    }
  } catch (const Error&) {
    // It will be fetched again.
  }
}

void PlannedIngest::take(std::span<const ArrivingChunk> chunks) {
  context_.throw_if_cancelled();
  try {
    std::uint64_t bytes = 0;
    for (const ArrivingChunk& chunk : chunks) bytes += chunk.bytes.size();
    context_.parallel_for(chunks.size(), bytes, [&](std::size_t i) { land(chunks[i]); });
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    context_.cancel();
    throw;
  }
  report();
}

void PlannedIngest::land(const ArrivingChunk& chunk) {
  const WantedChunk& wanted = wanted_[chunk.wanted];
  if (chunk.bytes.size() != wanted.length || Digest::of(chunk.bytes) != wanted.digest)
    throw CorruptError(source_->damage_to(wanted));
  if (arrived_[chunk.wanted].exchange(true)) return;
  for (auto [target, end] = targets_.equal_range(wanted.number); target != end; ++target) {
    write(target->second, chunk.bytes);
    bytes_landed_ += wanted.length;
  }
}

void PlannedIngest::write(const Target& target, std::span<const std::byte> bytes) {
  const Plan::NewSegment& planned = plan_.segments[target.segment];
  Filling& filling = filling_[target.segment];
  std::unique_lock lock(mutex_);
  if (!filling.writer) {
    filling.writer = std::make_unique<PlannedSegmentWriter>(
        planned.id, lasting_ != nullptr ? lasting_->stage(planned.id) : finished_.stage(planned.id),
        planned.chunks);
  }
  PlannedSegmentWriter& writer = *filling.writer;
  lock.unlock();
  writer.write(target.chunk, bytes);
  lock.lock();
  if (++filling.written < planned.chunks.size()) return;
  finished_.add(writer.finish());
  filling.writer.reset();
}

}  // namespace mstore
