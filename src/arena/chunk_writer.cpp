#include "arena/chunk_writer.hpp"

#include <algorithm>

#include "arena/budget.hpp"
#include "base/text.hpp"

namespace mstore {
namespace {

/// Small enough to still be in the cache when it is compared or written.
constexpr std::uint64_t batch_size = 16 << 20;
constexpr std::size_t batch_chunks = 1024;

bool all_zero(std::span<const std::byte> bytes) {
  return bytes[0] == std::byte{0} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

/// Reads in pieces that stay in the cache. An I/O fault here would be a signal through a mapping.
bool stored_equals(const Segment& segment, std::uint64_t offset, std::span<const std::byte> bytes) {
  std::array<std::byte, 64 << 10> piece;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  if (!segment.holds(offset, bytes.size())) return false;
  try {
    for (std::size_t done = 0; done < bytes.size(); done += piece.size()) {
      const std::size_t step = std::min(piece.size(), bytes.size() - done);
      segment.read(offset + done, std::span(piece).first(step));
      if (std::memcmp(piece.data(), bytes.data() + done, step) != 0) return false;
    }
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace

void throw_collision(const Digest& digest) {
  throw ConflictError(cat("two different chunks have the hash ", digest.hex(),
                          ". Unless one was made to collide, a tensor",
                          " was written to during the save; nothing was saved"));
}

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
  const bool all_known =
      std::ranges::all_of(jobs, [](const Job& job) { return job.storage->catalog != nullptr; });
  context_.parallel_for(jobs.size(), all_known ? 0 : bytes, [&](std::size_t i) { identify(jobs[i]); });
  look_up(jobs);
  std::uint64_t to_compare = 0;
  for (const Job& job : jobs) to_compare += job.hint ? job.scratch.size() : 0;
  context_.parallel_for(jobs.size(), to_compare, [&](std::size_t i) { confirm(jobs[i]); });
  for (Job& job : jobs) {
    // A mere patch is not worth the padding.
    if (job.index == 0)
      on_huge_pages_ = job.storage->size >= huge_storage &&
                       std::ranges::none_of(jobs, [](const Job& other) { return other.old.has_value(); });
    bytes_done_ += job.scratch.size();
    placed_.places.push_back(job.old ? *job.old : place(job));
    placed_.shapes.push_back(job.shape());
    placed_.digests.push_back(job.digest);
  }
  context_.report({"saving", bytes_done_, bytes_given_});
}

void ChunkWriter::identify(Job& job) const {
  const Catalog* known = job.storage->catalog;
  const std::uint64_t number = job.storage->first_chunk + job.index;
  job.digest = known != nullptr ? known->digests[number] : Digest::of(job.load());
  if (base_ != nullptr && known == &base_->manifest().catalog()) {
    job.old = base_->manifest().location(base_->chunk(number, job.shape()));
  } else if (is_zero_chunk(job.digest, job.scratch.size())) {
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
  const std::vector<std::optional<Location>> hints = sink_.find(digests);
  for (std::size_t i = 0; i < asking.size(); ++i) {
    if (hints[i] && hints[i]->suits(asking[i]->shape())) asking[i]->hint = hints[i];
  }
}

void ChunkWriter::confirm(Job& job) const {
  if (!job.hint) return;
  const std::shared_ptr<const Segment> segment = sink_.old_segment(job.hint->segment);
  const std::uint64_t offset = job.hint->offset;
  if (job.bytes.empty() ? segment->read_sound(offset, job.digest, job.scratch)
                        : stored_equals(*segment, offset, job.bytes)) {
    job.old = job.hint;
  } else if (!job.bytes.empty()) {
    std::vector<std::byte> stored(job.bytes.size());
    if (segment->read_sound(offset, job.digest, stored) && text_of(stored) != text_of(job.bytes))
      throw_collision(job.digest);
  }
}

Location ChunkWriter::place(Job& job) {
  const auto earlier = appended_.find(job.digest);
  if (earlier != appended_.end() && earlier->second.suits(job.shape())) {
    read_back_.resize(job.scratch.size());
    sink_.read_back(earlier->second, read_back_);
    if (text_of(read_back_) != text_of(job.load())) throw_collision(job.digest);
    return earlier->second;
  }
  const Location location =
      sink_.append(job.digest, job.load(), alignment_for_new(job.shape(), on_huge_pages_),
                   !job.storage->reader, bytes_given_ - bytes_done_);
  appended_.insert_or_assign(job.digest, location);
  bytes_added_ += job.scratch.size();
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
