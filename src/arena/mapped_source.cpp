#include "arena/mapped_source.hpp"

#include <algorithm>
#include <unordered_set>

namespace mstore {
namespace {

/// Up to here, copying a duplicate is cheaper than another mapping.
constexpr std::uint64_t largest_copied_duplicate = 4096;

std::uint64_t key_of(const ChunkRecord& chunk) {
  return chunk.offset / chunk_alignment + (std::uint64_t{chunk.segment} << 48);
}

}  // namespace

MappedSource::MappedSource(std::shared_ptr<const StoredModel> model, Mode mode)
    : Source(mode), model_(std::move(model)), lanes_(model_->segments().size()) {}

StorageData MappedSource::data(std::uint32_t storage) const {
  return {description().storage(storage).size(), nullptr, std::make_shared<StoredStorage>(model_, storage)};
}

std::optional<FileRange> MappedSource::locate(std::uint32_t storage, std::uint64_t offset,
                                              std::uint64_t length) const {
  const std::vector<StoredModel::Run> runs = model_->runs(storage, offset, length);
  if (runs.size() != 1 || runs[0].segment == zero_segment) return {};
  return FileRange{model_->segments()[runs[0].segment].file.path(), runs[0].offset, length};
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
    return in_lane(first, users++);
  }

  const std::vector<StoredModel::Run> runs = model_->runs(storage, 0, record.size());
  bool first_user = runs.size() == 1 && !first.zero();
  for (std::uint64_t i = 0; first_user && i < count; ++i)
    first_user = !users_.contains(key_of(model_->chunk(record, i)));
  if (!first_user) return stitch(runs, record.size());
  for (std::uint64_t i = 0; i < count; ++i) users_[key_of(model_->chunk(record, i))] = 1;
  return in_lane(first, 0);
}

Buffer MappedSource::in_lane(const ChunkRecord& first, std::uint32_t lane) {
  std::vector<std::shared_ptr<os::Mapping>>& lanes = lanes_[first.segment];
  if (lane >= lanes.size()) {
    const Segment& segment = model_->segments()[first.segment];
    // Lanes of a very large file could also use up the address space.
    const bool affordable =
        os::mapping_budget_allows(1) && lane * segment.header.table_offset < (std::uint64_t{1} << 42);
    if (lane > lanes.size() || !affordable) return {};
    lanes.push_back(os::Mapping::of(segment.file, segment.header.table_offset, access()));
  }
  return {lanes[lane], lanes[lane]->data() + first.offset};
}

Buffer MappedSource::stitch(const std::vector<StoredModel::Run>& runs, std::uint64_t size) const {
  if (!os::mapping_budget_allows(runs.size())) return {};
  // The address is chosen to suit as many bytes as can have huge pages.
  std::map<std::uint64_t, std::uint64_t> bytes_by_phase{{0, 0}};
  for (const StoredModel::Run& run : runs) {
    if (run.segment != zero_segment) bytes_by_phase[run.offset % chunk_size] += run.length;
  }
  const auto best =
      std::ranges::max_element(bytes_by_phase, {}, [](const auto& item) { return item.second; });
  const auto mapping = os::Mapping::reserve(size, best->first, access());
  for (const StoredModel::Run& run : runs) {
    if (run.segment == zero_segment) continue;
    mapping->overlay(run.position, model_->segments()[run.segment].file, run.offset, run.length);
  }
  return {mapping, mapping->data()};
}

void MappedSource::read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) const {
  model_->read(storage, offset, out);
}

void MappedSource::bring_in(std::span<const std::byte> mapped) const {
  os::populate(mapped);
}

void MappedSource::give_back(std::span<const std::span<const std::byte>> mapped) const {
  for (const std::span<const std::byte> range : mapped) os::page_out(range);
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
    model_->segments()[range.segment].file.drop_cache(range.offset - lead,
                                                      round_up(range.length + lead, chunk_size));
  }
}

}  // namespace mstore
