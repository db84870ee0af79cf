#include "arena/chunk_writer.hpp"

#include <algorithm>

#include "arena/budget.hpp"
#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace mstore {
namespace {

/// Small enough to still be in the cache when it is compared or written.
constexpr std::uint64_t batch_size = 16 << 20;
constexpr std::size_t batch_chunks = 1024;
/// From this size, starting on a huge page costs a storage under 1% in padding.
constexpr std::uint64_t huge_storage = 256 << 20;

[[noreturn]] void throw_collision(const Digest& digest) {
  throw ConflictError(cat("two different chunks have the hash ", digest.hex(),
                          ". Unless one was made to collide, a tensor",
                          " was written to during the save; nothing was saved"));
}

bool all_zero(std::span<const std::byte> bytes) {
  return bytes[0] == std::byte{0} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

/// Reads in pieces that stay in the cache. An I/O fault here would be a signal through a mapping.
bool stored_equals(const Segment& segment, std::uint64_t offset, std::span<const std::byte> bytes) {
  std::array<std::byte, 64 << 10> piece;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  try {
    for (std::size_t done = 0; done < bytes.size(); done += piece.size()) {
      const std::size_t step = std::min(piece.size(), bytes.size() - done);
      segment.file.read(offset + done, std::span(piece).first(step));
      if (std::memcmp(piece.data(), bytes.data() + done, step) != 0) return false;
    }
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace

void ChunkWriter::write(std::span<const StorageData> storages) {
  if (!scratch_) scratch_ = os::Mapping::anonymous(batch_size, false);
  for (const StorageData& storage : storages) bytes_given_ += storage.size;
  std::vector<Job> jobs;
  std::uint64_t bytes = 0;
  for (const StorageData& storage : storages) {
    for (std::uint64_t index = 0; index < chunk_count(storage.size); ++index) {
      const std::size_t length = chunk_length(storage.size, index);
      if (bytes + length > batch_size || jobs.size() == batch_chunks) {
        write_batch(jobs, bytes);
        jobs.clear();
        bytes = 0;
      }
      jobs.push_back({.storage = &storage, .index = index, .scratch = {scratch_->data() + bytes, length}});
      bytes += round_up(length, chunk_alignment);
    }
  }
  write_batch(jobs, bytes);
  sink_.settle();
}

void ChunkWriter::write_batch(std::span<Job> jobs, std::uint64_t bytes) {
  if (jobs.empty()) return;
  const bool all_stored = std::ranges::all_of(jobs, [](const Job& job) {
    return dynamic_cast<const StoredStorage*>(job.storage->reader.get()) != nullptr;
  });
  parallel_for(jobs.size(), all_stored ? 0 : bytes, [&](std::size_t i) { identify(jobs[i]); });
  look_up(jobs);
  std::uint64_t to_compare = 0;
  for (const Job& job : jobs) to_compare += job.unconfirmed != nullptr ? job.scratch.size() : 0;
  parallel_for(jobs.size(), to_compare, [&](std::size_t i) { confirm(jobs[i]); });
  for (Job& job : jobs) {
    // A later version that replaces one of these chunks then splits no neighbour's huge page. A mere patch
    // is not worth the padding.
    if (job.index == 0)
      on_huge_pages_ = job.storage->size >= huge_storage &&
                       std::ranges::none_of(jobs, [](const Job& other) { return other.old || other.zero; });
    place(job);
  }
  report_progress({"saving", bytes_done_, bytes_given_});
}

void ChunkWriter::identify(Job& job) const {
  if (const auto* stored = dynamic_cast<const StoredStorage*>(job.storage->reader.get())) {
    const StoredModel& model = *stored->model;
    const ChunkRecord chunk = model.chunk(model.description().storage(stored->storage), job.index);
    job.digest = chunk.digest;
    job.zero = chunk.zero();
    if (!job.zero && sink_.shares_arena(model)) job.old = model.manifest().location(chunk);
    return;
  }
  job.digest = Digest::of(job.load());
  job.zero = job.bytes.size() == chunk_size && job.digest == zero_digest();
  if (job.zero && !all_zero(job.bytes)) throw_collision(job.digest);
}

void ChunkWriter::look_up(std::span<Job> jobs) {
  std::vector<Job*> asking;
  std::vector<Digest> digests;
  for (Job& job : jobs) {
    if (job.old && admit(*job.old, job) == nullptr) job.old.reset();
    if (job.zero || job.old) continue;
    asking.push_back(&job);
    digests.push_back(job.digest);
  }
  if (asking.empty()) return;
  const std::vector<std::optional<Location>> hints = sink_.find(digests);
  for (std::size_t i = 0; i < asking.size(); ++i) {
    const std::optional<Location>& hint = hints[i];
    if (!hint) continue;
    asking[i]->unconfirmed = admit(*hint, *asking[i]);
    if (asking[i]->unconfirmed != nullptr) asking[i]->old = hint;
  }
}

const Segment* ChunkWriter::admit(const Location& location, const Job& job) {
  if (location.offset % alignment_for(job.storage->size) != 0) return nullptr;
  auto found = old_segments_.find(location.segment);
  if (found == old_segments_.end()) {
    if (old_segments_.size() >= budget::segments(job.scratch.size(), bytes_given_)) return nullptr;
    found = old_segments_.emplace(location.segment, sink_.open_segment(location.segment)).first;
  }
  return found->second.holds(location.offset, job.scratch.size()) ? &found->second : nullptr;
}

void ChunkWriter::confirm(Job& job) {
  if (job.unconfirmed == nullptr || !job.old) return;
  const Segment& segment = *job.unconfirmed;
  if (job.bytes.empty()) {
    if (!segment.read_sound(job.old->offset, job.digest, job.scratch)) job.old.reset();
  } else if (!stored_equals(segment, job.old->offset, job.bytes)) {
    std::vector<std::byte> stored(job.bytes.size());
    if (segment.read_sound(job.old->offset, job.digest, stored) && text_of(stored) != text_of(job.bytes)) {
      throw_collision(job.digest);
    }
    job.old.reset();
  }
}

bool ChunkWriter::may_place(const Job& job, const std::optional<Location>& location) const {
  if (location && location->offset % alignment_for(job.storage->size) != 0) return false;
  if (job.storage->size <= chunk_size || run_breaks_ < budget::runs) return true;
  // Starting a storage on an old chunk may cost one more break, so it too has an end.
  return job.index == 0 ? run_breaks_ < 2 * budget::runs : location == run_end_;
}

void ChunkWriter::place(Job& job) {
  const std::size_t length = job.scratch.size();
  bytes_done_ += length;
  std::optional<Location> location;
  if (job.zero && may_place(job, std::nullopt)) {
    placement_.add_zero();
  } else {
    const auto earlier = appended_.find(job.digest);
    if (job.old && may_place(job, job.old)) {
      location = job.old;
    } else if (earlier != appended_.end() && may_place(job, earlier->second)) {
      location = earlier->second;
      read_back_.resize(length);
      sink_.read_back(*location, read_back_);
      if (text_of(read_back_) != text_of(job.load())) throw_collision(job.digest);
    } else {
      // A full chunk is always mappable, since a longer storage may come to want it.
      const std::uint64_t of_full_chunk = on_huge_pages_ ? chunk_size : mappable_alignment;
      const std::uint64_t alignment = length == chunk_size ? of_full_chunk : alignment_for(job.storage->size);
      location =
          sink_.append(job.digest, job.load(), alignment, !job.storage->reader, bytes_given_ - bytes_done_);
      appended_.insert_or_assign(job.digest, *location);
      bytes_added_ += length;
    }
    placement_.add(job.digest, *location);
  }
  if (job.index > 0 && location != run_end_) ++run_breaks_;
  run_end_ = location;
  if (run_end_) run_end_->offset += length;
}

}  // namespace mstore
