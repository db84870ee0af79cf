#include "arena/chunk_writer.hpp"

#include <algorithm>

#include "arena/budget.hpp"
#include "base/text.hpp"

namespace mstore {
namespace {

/// Small enough to still be in the cache when it is written.
constexpr std::uint64_t batch_size = 16 << 20;
/// After a batch that had nothing to write, since each batch starts its threads anew.
constexpr std::uint64_t long_batch_size = 64 << 20;
constexpr std::size_t batch_chunks = 4096;
/// A thread hashes this much or one chunk more, and compares it while it is still in that core's cache.
constexpr std::uint64_t turn_size = 1 << 20;

bool all_zero(std::span<const std::byte> bytes) {
  return bytes[0] == std::byte{0} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

}  // namespace

void throw_collision(const Digest& digest) {
  throw ConflictError(cat("two different chunks have the hash ", digest.hex(),
                          ". Unless one was made to collide, a tensor",
                          " was written to during the save; nothing was saved"));
}

void ChunkWriter::write(std::span<const StorageData> storages) {
  ++calls_;
  std::size_t chunks = 0;
  for (const StorageData& storage : storages) {
    bytes_given_ += storage.size;
    chunks += chunk_count(storage.size);
  }
  if (placed_.places.empty() && storages.size() > batch_chunks) {
    const std::size_t room = std::min(chunks, 2 * storages.size());
    placed_.places.reserve(room);
    placed_.shapes.reserve(room);
    placed_.digests.reserve(room);
    appended_.reserve(room);
  }
  std::vector<Job> jobs;
  std::uint64_t most_bytes = batch_size;
  std::uint64_t bytes = 0;
  std::uint64_t scratch_used = 0;
  for (const StorageData& storage : storages) {
    if (storage.reader && !scratch_) scratch_ = os::Mapping::anonymous(batch_size, false);
    for (std::uint64_t index = 0; index < chunk_count(storage.size); ++index) {
      const auto length = static_cast<std::uint32_t>(chunk_length(storage.size, index));
      const std::uint64_t room = storage.reader ? round_up(length, chunk_alignment) : 0;
      if (bytes + length > most_bytes || scratch_used + room > batch_size || jobs.size() == batch_chunks) {
        most_bytes = write_batch(jobs) ? long_batch_size : batch_size;
        jobs.clear();
        bytes = scratch_used = 0;
      }
      jobs.push_back({&storage, index, length, storage.reader ? scratch_->data() + scratch_used : nullptr});
      bytes += length;
      scratch_used += room;
    }
  }
  write_batch(jobs);
  sink_.settle();
}

bool ChunkWriter::write_batch(std::span<Job> jobs) {
  if (jobs.empty()) return true;
  std::vector<std::span<Job>> turns;
  std::uint64_t to_read = 0;
  for (std::size_t first = 0, end = 0; first < jobs.size(); first = end) {
    for (std::uint64_t bytes = 0; end < jobs.size() && bytes < turn_size; bytes += jobs[end++].length)
      to_read += is_carried(jobs[end]) ? 0 : jobs[end].length;
    turns.push_back(jobs.subspan(first, end - first));
  }
  OldBytes old_bytes(direct_);
  context_.parallel_for(turns.size(), to_read, [&](std::size_t turn) {
    for (Job& job : turns[turn]) identify(job);
    look_up(turns[turn]);
    confirm(turns[turn], old_bytes);
  });
  const auto old = static_cast<std::size_t>(
      std::ranges::count_if(jobs, [](const Job& job) { return job.old.has_value(); }));
  for (Job& job : jobs) {
    // A mere patch is not worth the padding.
    if (job.index == 0) on_huge_pages_ = job.storage->size >= huge_storage && old == 0;
    bytes_done_ += job.length;
    placed_.places.push_back(job.old ? *job.old : place(job));
    placed_.shapes.push_back(job.shape());
    placed_.digests.push_back(job.digest);
  }
  context_.report({"saving", bytes_done_, bytes_given_});
  return old == jobs.size();
}

bool ChunkWriter::is_carried(const Job& job) const {
  return base_ != nullptr && job.storage->catalog == &base_->manifest().catalog();
}

void ChunkWriter::identify(Job& job) const {
  const Catalog* known = job.storage->catalog;
  const std::uint64_t number = job.storage->first_chunk + job.index;
  job.digest = known != nullptr ? known->digests[number] : Digest::of(job.load());
  if (is_carried(job)) {
    job.old = base_->manifest().location(base_->chunk(number, job.shape()));
  } else if (is_zero_chunk(job.digest, job.length)) {
    if (known == nullptr && !all_zero(job.bytes)) throw_collision(job.digest);
    job.old = Location();
  }
}

void ChunkWriter::look_up(std::span<Job> jobs) {
  std::vector<Job*> asking;
  std::vector<Digest> digests;
  for (Job& job : jobs) {
    if (!job.old) digests.push_back(asking.emplace_back(&job)->digest);
  }
  if (asking.empty()) return;
  const std::lock_guard lock(finding_);
  const std::vector<std::optional<Location>> hints = sink_.find(digests);
  for (std::size_t i = 0; i < asking.size(); ++i) {
    if (hints[i] && hints[i]->suits(asking[i]->shape())) asking[i]->hint = hints[i];
  }
}

void ChunkWriter::confirm(std::span<Job> jobs, OldBytes& old_bytes) const {
  std::vector<Job*> hinted;
  for (Job& job : jobs) {
    if (job.hint) hinted.push_back(&job);
  }
  std::vector<std::byte> room;
  // Chunks that lie together in a segment are read together.
  for (std::size_t first = 0, end = 0; first < hinted.size(); first = end) {
    const Location start = *hinted[first]->hint;
    const std::shared_ptr<const Segment> segment = sink_.old_segment(start.segment);
    std::uint64_t reached = start.offset + hinted[first]->length;
    for (end = first + 1; end < hinted.size(); ++end) {
      const Job& next = *hinted[end];
      if (next.hint->segment != start.segment || next.hint->offset < start.offset ||
          next.hint->offset > reached + std::min<std::uint64_t>(mappable_alignment, next.length + 4096)) {
        break;
      }
      reached = std::max(reached, next.hint->offset + next.length);
    }
    const std::span<const std::byte> together =
        old_bytes.view(segment, start.offset, reached - start.offset, room);
    for (Job* job : std::span(hinted).subspan(first, end - first)) {
      if (!together.empty()) {
        confirm(*job, together.subspan(job->hint->offset - start.offset, job->length));
      } else if (end - first > 1) {
        // One bad sector, or one wrong hint, must not cost its neighbours their places.
        confirm(*job, old_bytes.view(segment, job->hint->offset, job->length, room));
      }
    }
  }
}

void ChunkWriter::confirm(Job& job, std::span<const std::byte> stored) {
  if (stored.empty()) return;
  if (!job.bytes.empty() && text_of(stored) == text_of(job.bytes)) {
    job.old = job.hint;
  } else if (Digest::of(stored) == job.digest) {
    if (!job.bytes.empty()) throw_collision(job.digest);
    job.old = job.hint;
  }
}

std::span<const std::byte> ChunkWriter::bytes_of_earlier(const Appended& earlier, std::size_t length) {
  if (earlier.call == calls_ && !earlier.lent.empty()) return earlier.lent;
  if (repeated_at_ != earlier.location || repeated_.size() != length) {
    repeated_at_ = {};
    repeated_.resize(length);
    sink_.read_back(earlier.location, repeated_);
    repeated_at_ = earlier.location;
  }
  return repeated_;
}

Location ChunkWriter::place(Job& job) {
  const auto [earlier, fresh] = appended_.try_emplace(job.digest);
  if (!fresh && earlier->second.location.suits(job.shape())) {
    if (text_of(bytes_of_earlier(earlier->second, job.length)) != text_of(job.load()))
      throw_collision(job.digest);
    return earlier->second.location;
  }
  const bool lent = !job.storage->reader;
  const Location location =
      sink_.append(job.digest, job.load(), alignment_for_new(job.shape(), on_huge_pages_), lent,
                   bytes_given_ - bytes_done_);
  earlier->second = {location, lent ? job.bytes : std::span<const std::byte>(), calls_};
  bytes_added_ += job.length;
  return location;
}

void ChunkWriter::adopt(const PlacedChunks& placed) {
  for (std::size_t i = 0; i < placed.places.size(); ++i) {
    const Location& place = placed.places[i];
    const std::uint32_t length = placed.shapes[i].length();
    if (place.zero() ? is_zero_chunk(placed.digests[i], length)
                     : place.suits(placed.shapes[i]) &&
                           sink_.old_segment(place.segment)->holds(place.offset, length)) {
      continue;
    }
    throw ConflictError(cat("the chunk ", placed.digests[i].hex(),
                            " is not where another process put it; nothing was saved"));
  }
  placed_.shapes.insert(placed_.shapes.end(), placed.shapes.begin(), placed.shapes.end());
  placed_.digests.insert(placed_.digests.end(), placed.digests.begin(), placed.digests.end());
  placed_.places.insert(placed_.places.end(), placed.places.begin(), placed.places.end());
}

void ChunkWriter::fit_budgets(const std::function<Placement()>& earlier) {
  const auto spread = budget::Spread::of(placed_.shapes, placed_.places, context_.environment());
  if (spread.within_budgets()) return;
  if (earlier && spread.run_breaks > spread.allowed_run_breaks) follow(earlier());
  placed_.places = budget::place(
      placed_.shapes, placed_.digests, {placed_.places.begin(), placed_.places.end()}, context_.environment(),
      [&](std::size_t number, std::uint64_t alignment) { return store_again(number, alignment); },
      [&](const Digest& segment) { return sink_.is_own(segment); });
}

void ChunkWriter::follow(const Placement& earlier) {
  std::vector<std::byte> theirs;
  for (std::size_t i = 0; i < earlier.size(); ++i) {
    if (earlier[i].zero() || earlier[i] == placed_.places[i] || placed_.shapes[i].storage_size <= chunk_size)
      continue;
    context_.report({"saving", bytes_done_, bytes_given_});
    theirs.resize(placed_.shapes[i].length());
    if (sink_.old_segment(earlier[i].segment)->read_sound(earlier[i].offset, placed_.digests[i], theirs) &&
        read_placed(i, read_back_) && text_of(theirs) == text_of(read_back_)) {
      placed_.places[i] = earlier[i];
    }
  }
}

/// False if it is an old chunk, and damaged.
bool ChunkWriter::read_placed(std::size_t number, std::vector<std::byte>& out) {
  const Location& place = placed_.places[number];
  out.assign(placed_.shapes[number].length(), std::byte{0});
  if (place.zero()) return true;
  if (!sink_.is_own(place.segment))
    return sink_.old_segment(place.segment)->read_sound(place.offset, placed_.digests[number], out);
  sink_.read_back(place, out);
  return true;
}

Location ChunkWriter::store_again(std::size_t number, std::uint64_t alignment) {
  // Damage that was carried unread stays in its one place, for gc to heal.
  if (!read_placed(number, read_back_)) return placed_.places[number];
  bytes_added_ += read_back_.size();
  context_.report({"saving", bytes_done_, bytes_given_});
  return sink_.append(placed_.digests[number], read_back_, alignment, false, 0);
}

}  // namespace mstore
