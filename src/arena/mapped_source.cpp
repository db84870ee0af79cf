#include "arena/mapped_source.hpp"

#include <algorithm>
#include <unordered_set>

#include "os/eviction.hpp"

namespace mstore {
namespace {

/// Up to here, copying a duplicate is cheaper than another mapping.
constexpr std::uint64_t largest_copied_duplicate = 4096;

std::uint64_t key_of(const ChunkRecord& chunk) {
  return chunk.offset / chunk_alignment + (std::uint64_t{chunk.segment} << 48);
}

/// The address, modulo 2 MiB, at which these runs get the most huge pages.
std::uint64_t best_phase(const std::vector<StoredModel::Run>& runs) {
  std::map<std::uint64_t, std::uint64_t> huge_bytes{{0, 0}};
  for (const StoredModel::Run& run : runs) {
    const std::uint64_t start = round_up(run.offset, chunk_size);
    const std::uint64_t end = round_down(run.offset + run.length, chunk_size);
    if (run.segment != zero_segment && start < end)
      huge_bytes[(run.offset - run.position) % chunk_size] += end - start;
  }
  return std::ranges::max_element(huge_bytes, {}, [](const auto& item) { return item.second; })->first;
}

class StoredStorage final : public ByteReader {
 public:
  StoredStorage(std::shared_ptr<const StoredModel> model, std::uint32_t storage)
      : model_(std::move(model)), storage_(storage) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    model_->read_checked(storage_, offset, out);
  }

 private:
  std::shared_ptr<const StoredModel> model_;
  std::uint32_t storage_;
};

}  // namespace

MappedSource::MappedSource(std::shared_ptr<const StoredModel> model, Mode mode)
    : Source(mode), model_(std::move(model)) {}

StorageData MappedSource::data(std::uint32_t storage) const {
  const fb::Storage& record = description().storage(storage);
  return {record.size(), nullptr, std::make_shared<StoredStorage>(model_, storage),
          &model_->manifest().catalog(), record.first_chunk()};
}

std::optional<FileRange> MappedSource::locate(std::uint32_t storage, std::uint64_t offset,
                                              std::uint64_t length) const {
  const std::vector<StoredModel::Run> runs = model_->runs(storage, offset, length);
  if (runs.size() != 1 || runs[0].segment == zero_segment) return {};
  return FileRange{model_->segments()[runs[0].segment].path(), runs[0].offset, length};
}

Sizes MappedSource::chunk_sizes() const {
  Sizes sizes;
  std::unordered_set<std::uint64_t> seen;
  model_->manifest().for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
    if (chunk.zero()) {
      sizes.saved_by_zeros += chunk.length;
    } else {
      (seen.insert(key_of(chunk)).second ? sizes.stored_bytes : sizes.saved_by_equal_chunks) += chunk.length;
    }
  });
  return sizes;
}

Source::Check MappedSource::check(std::span<const std::uint32_t> storages) const {
  return model_->check(storages, mode() != Mode::copy, nullptr);
}

Buffer MappedSource::map(std::uint32_t storage) {
  const fb::Storage& record = description().storage(storage);
  const ChunkRecord first = model_->chunk(record, 0);
  const std::uint64_t count = chunk_count(record.size());
  if (count == 1 && !first.zero()) {
    std::uint32_t& users = users_[key_of(first)];
    if (users > 0 && record.size() <= largest_copied_duplicate) return {};
    return in_lane(first, record.size(), users++);
  }

  std::vector<StoredModel::Run> runs = model_->runs(storage, 0, record.size());
  bool first_user = runs.size() == 1 && !first.zero();
  for (std::uint64_t i = 0; first_user && i < count; ++i)
    first_user = !users_.contains(key_of(model_->chunk(record, i)));
  if (!first_user) return stitch(std::move(runs), record.size());
  for (std::uint64_t i = 0; i < count; ++i) users_[key_of(model_->chunk(record, i))] = 1;
  return in_lane(first, record.size(), 0);
}

Buffer MappedSource::in_lane(const ChunkRecord& first, std::uint64_t size, std::uint32_t lane) {
  bytes_handed_out_ += size;
  if (auto nearest = windows_.upper_bound({first.segment, lane, first.offset}); nearest != windows_.begin()) {
    const auto& [key, window] = *--nearest;
    const std::uint64_t start = std::get<2>(key);
    if (key == std::tuple(first.segment, lane, start) && fits(first.offset - start, size, window->size()))
      return {window, window->data() + (first.offset - start)};
  }
  if (!os::mapping_budget_allows(1)) return {};

  // A window reaches ahead while all together span under four times what is used of them. So a model that is
  // read in order takes a few, and a small one in a large segment takes few addresses. The last term keeps
  // chunks that are strewn thinly from taking a window each.
  // A model of long storages is known to be large without looking at them, and gets its room at once.
  const std::uint64_t full_chunks =
      description().chunks - std::min(description().chunks, description().storages.size());
  const std::uint64_t room = std::max(4 * bytes_handed_out_, 2 * full_chunks * chunk_size);
  const std::uint64_t allowance = room - std::min(room, bytes_in_windows_);
  const std::uint64_t length = std::max({size, allowance, lane == 0 ? windows_.size() << 10 : 0});
  const std::uint64_t unit = length >= chunk_size ? chunk_size : mappable_alignment;
  const Segment& segment = model_->segments()[first.segment];
  const std::uint64_t start = round_down(first.offset, unit);
  const std::uint64_t end = std::min(round_up(first.offset + length, unit), segment.body_size());
  const std::shared_ptr<os::Mapping> window = segment.map(start, end - start, access());
  if (!window) return {};
  auto enclosed = windows_.lower_bound({first.segment, lane, start});
  while (enclosed != windows_.end() && enclosed->first < std::tuple(first.segment, lane, end) &&
         std::get<2>(enclosed->first) + enclosed->second->size() <= end) {
    enclosed = windows_.erase(enclosed);
  }
  windows_[{first.segment, lane, start}] = window;
  bytes_in_windows_ += end - start;
  return {window, window->data() + (first.offset - start)};
}

Buffer MappedSource::stitch(std::vector<StoredModel::Run> runs, std::uint64_t size) const {
  if (!os::mapping_budget_allows(runs.size())) return {};
  // Mapping the ends out to whole huge pages keeps those from being split.
  const StoredModel::Run first = runs.front();
  const StoredModel::Run last = runs.back();
  const std::uint64_t lead = first.segment == zero_segment ? 0 : first.offset % chunk_size;
  std::uint64_t trail = 0;
  if (last.segment != zero_segment) {
    const std::uint64_t end = last.offset + last.length;
    trail = std::min(round_up(end, chunk_size), model_->segments()[last.segment].body_size()) - end;
  }
  for (StoredModel::Run& run : std::span(runs).subspan(1)) run.position += lead;
  runs.front().offset -= lead;
  runs.front().length += lead;
  runs.back().length += trail;

  const auto mapping = os::Mapping::reserve(lead + size + trail, best_phase(runs), access());
  for (const StoredModel::Run& run : runs) {
    if (run.segment == zero_segment) continue;
    const std::shared_ptr<const os::File> file = model_->segments()[run.segment].file();
    if (!file) return {};
    mapping->overlay(run.position, *file, run.offset, run.length);
  }
  return {mapping, mapping->data() + lead};
}

void MappedSource::fill(std::span<const Read> reads) const {
  os::GatheredReads gathered;
  for (const Read& read : reads) model_->read(read.storage, read.offset, read.out, gathered);
  gathered.flush();
}

void MappedSource::bring_in(std::span<const std::byte> mapped) const {
  os::populate(mapped);
}

void MappedSource::give_back(std::span<const std::span<const std::byte>> mapped) const {
  os::page_out(mapped);
  // Whole ranges, since the kernel keeps a huge page that a request only partly covers.
  std::vector<StoredModel::Run> ranges;
  model_->manifest().for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
    if (chunk.zero()) return;
    if (ranges.empty() || ranges.back().segment != chunk.segment || chunk.offset < ranges.back().offset ||
        chunk.offset > ranges.back().offset + ranges.back().length + mappable_alignment) {
      ranges.push_back({0, chunk.segment, chunk.offset, 0});
    }
    ranges.back().length = std::max(ranges.back().length, chunk.offset + chunk.length - ranges.back().offset);
  });
  for (const StoredModel::Run& range : ranges) {
    const std::uint64_t lead = range.offset % chunk_size;
    if (const std::shared_ptr<const os::File> file = model_->segments()[range.segment].file())
      file->drop_cache(range.offset - lead, round_up(range.length + lead, chunk_size));
  }
}

}  // namespace mstore
