#include "arena/stored_model.hpp"

#include <algorithm>
#include <atomic>

#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace mstore {

namespace {

/// The part of a segment that a check reads.
struct CheckedRange {
  std::uint64_t start = UINT64_MAX;
  std::uint64_t end = 0;
  std::uint64_t bytes = 0;
  std::shared_ptr<os::Mapping> mapping;

  void add(const ChunkRecord& chunk) {
    start = std::min(start, round_down(chunk.offset, chunk_size));
    end = std::max(end, chunk.offset + chunk.length);
    bytes += chunk.length;
  }
  /// A few scattered chunks are read instead, which takes no addresses.
  bool worth_mapping() const {
    return bytes >= mappable_alignment && (end - start) / 4 <= bytes + chunk_size;
  }
};

}  // namespace

const Segment* StoredModel::lost_segment() const {
  const auto lost = std::ranges::find_if_not(segments_, &std::string::empty, &Segment::problem);
  return lost != segments_.end() ? &*lost : nullptr;
}

ChunkRecord StoredModel::chunk(std::uint64_t number, const ChunkShape& shape) const {
  const ChunkRecord record = manifest_.chunk(number, shape);
  if (!record.zero() && !segments_[record.segment].holds(record.offset, record.length)) {
    throw CorruptError(damage_to(record));
  }
  return record;
}

std::string StoredModel::damage_to(const ChunkRecord& chunk) const {
  if (chunk.zero()) return cat(quote(description().origin), " has lost the place of a chunk");
  const Segment& segment = segments_[chunk.segment];
  if (!segment.problem().empty()) return segment.problem();
  return cat(quote(segment.path()), " is damaged: the ", chunk.length, " bytes at ", chunk.offset,
             " fail their hash; ",
             arena_.empty() ? "restore it from a copy" : "save a good copy of the model and run gc");
}

std::vector<StoredModel::Run> StoredModel::runs(std::uint32_t storage, std::uint64_t offset,
                                                std::uint64_t length) const {
  const fb::Storage& record = description().storage(storage);
  std::vector<Run> all;
  for (std::uint64_t position = offset; position < offset + length;) {
    const ChunkRecord found = chunk(record, position / chunk_size);
    const std::uint64_t skip = position % chunk_size;
    const std::uint64_t step = std::min(found.length - skip, offset + length - position);
    if (!all.empty() && all.back().segment == found.segment &&
        (found.zero() || all.back().offset + all.back().length == found.offset)) {
      all.back().length += step;
    } else {
      all.push_back({position, found.segment, found.offset + skip, step});
    }
    position += step;
  }
  return all;
}

void StoredModel::read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out,
                       os::GatheredReads& gathered) const {
  for (const Run& run : runs(storage, offset, out.size())) {
    const std::span<std::byte> part = out.subspan(run.position - offset, run.length);
    if (run.segment == zero_segment) {
      std::memset(part.data(), 0, part.size());
    } else {
      segments_[run.segment].read(run.offset, part, gathered);
    }
  }
}

void StoredModel::read_checked(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) const {
  const fb::Storage& record = description().storage(storage);
  std::vector<std::byte> scratch;
  os::GatheredReads gathered;
  while (!out.empty()) {
    const ChunkRecord found = chunk(record, offset / chunk_size);
    const std::uint64_t skip = offset % chunk_size;
    const std::size_t step = std::min<std::uint64_t>(found.length - skip, out.size());
    if (step != found.length) scratch.resize(found.length);
    const std::span<std::byte> whole = step == found.length ? out.first(step) : std::span(scratch);
    read(storage, offset - skip, whole, gathered);
    gathered.flush();
    if (Digest::of(whole) != found.digest) throw CorruptError(damage_to(found));
    if (step != found.length) std::memcpy(out.data(), whole.data() + skip, step);
    offset += step;
    out = out.subspan(step);
  }
}

Source::Check StoredModel::check(std::span<const std::uint32_t> storages, bool may_map,
                                 Verdicts* verdicts) const {
  struct Job {
    ChunkRecord chunk;
    bool damaged = false;
  };
  Source::Check result;
  std::vector<Job> jobs;
  std::vector<std::pair<std::uint32_t, std::size_t>> uses;
  std::unordered_map<Location, std::size_t> job_at;
  std::vector<CheckedRange> ranges(segments_.size());
  for (const std::uint32_t storage : storages) {
    const fb::Storage& record = description().storage(storage);
    for (std::uint64_t index = 0; index < chunk_count(record.size()); ++index) {
      const ChunkRecord found = manifest_.chunk(record, index);
      if (found.zero() ? found.digest != zero_digest
                       : !segments_[found.segment].holds(found.offset, found.length)) {
        result.damaged.emplace(storage, damage_to(found));
        continue;
      }
      if (found.zero()) continue;
      const Location location = manifest_.location(found);
      if (const auto sound =
              verdicts != nullptr ? verdicts->find(location, found.digest, found.length) : std::nullopt) {
        if (!*sound) result.damaged.emplace(storage, damage_to(found));
        continue;
      }
      std::size_t& job = job_at.try_emplace(location, jobs.size()).first->second;
      if (job == jobs.size() || jobs[job].chunk.digest != found.digest ||
          jobs[job].chunk.length != found.length) {
        job = jobs.size();
        jobs.push_back({found});
        result.bytes += found.length;
        ranges[found.segment].add(found);
      }
      uses.emplace_back(storage, job);
    }
  }
  for (std::size_t i = 0; may_map && i < ranges.size(); ++i) {
    CheckedRange& range = ranges[i];
    if (range.worth_mapping() && os::mapping_budget_allows(1))
      range.mapping = segments_[i].map(range.start, range.end - range.start, os::Access::read_only);
  }

  std::atomic<std::uint64_t> done = 0;
  parallel_for(jobs.size(), result.bytes, [&](std::size_t i) {
    const ChunkRecord& found = jobs[i].chunk;
    const CheckedRange& range = ranges[found.segment];
    const auto mapped = range.mapping
                            ? range.mapping->bytes().subspan(found.offset - range.start, found.length)
                            : std::span<const std::byte>();
    if (range.mapping && os::populate(mapped)) {
      jobs[i].damaged = Digest::of(mapped) != found.digest;
    } else {
      std::vector<std::byte> copy(found.length);
      jobs[i].damaged = !segments_[found.segment].read_sound(found.offset, found.digest, copy);
    }
    report_progress({"verifying", done += found.length, result.bytes});
  });

  for (const auto& [storage, job] : uses) {
    const ChunkRecord& found = jobs[job].chunk;
    if (jobs[job].damaged) result.damaged.emplace(storage, damage_to(found));
    if (verdicts != nullptr)
      verdicts->add(manifest_.location(found), found.digest, found.length, !jobs[job].damaged);
  }
  return result;
}

}  // namespace mstore
