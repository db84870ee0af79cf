#include "model/source.hpp"

#include <algorithm>
#include <numeric>

#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "base/threads.hpp"
#include "tensor/memory.hpp"

namespace mstore {
namespace {

constexpr std::uint64_t read_size = 8 << 20;

Source::Range range_of(const TensorRecord& record) {
  if (element_count(record.shape) == 0) return {record.storage, 0, 0};
  const Extent extent = checked_extent(record.dtype, record.shape, record.strides).value_or(Extent());
  return {record.storage, record.offset - static_cast<std::uint64_t>(-extent.low),
          static_cast<std::uint64_t>(extent.high - extent.low)};
}

}  // namespace

Source::Slot& Source::slot(std::uint32_t storage) {
  constexpr std::size_t page_size = std::tuple_size_v<Page>;
  if (pages_.empty()) pages_.resize(divide_up(description().storages.size(), page_size));
  std::unique_ptr<Page>& page = pages_[storage / page_size];
  if (!page) page = std::make_unique<Page>();
  return (*page)[storage % page_size];
}

void Source::prepare_locked(std::span<const std::uint32_t> storages) {
  std::vector<std::uint32_t> unmapped;
  for (const std::uint32_t storage : storages) {
    const std::uint64_t size = description().storage(storage).size();
    Slot& target = slot(storage);
    if (target.data != nullptr) continue;
    Buffer buffer = mode_ == Mode::copy || size == 0 ? Buffer{} : map(storage);
    if (buffer.data == nullptr) {
      unmapped.push_back(storage);
    } else {
      target = {std::move(buffer.owner), buffer.data, true};
    }
  }
  if (!unmapped.empty()) copy_in(unmapped);
}

void Source::copy_in(std::span<const std::uint32_t> storages) {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(storages.size());
  for (const std::uint32_t storage : storages) sizes.push_back(description().storages[storage].size());
  std::vector<Buffer> copies = allocate_together(sizes);
  std::vector<Read> reads;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < storages.size(); ++i) {
    for (std::uint64_t offset = 0; offset < sizes[i]; offset += read_size)
      reads.push_back(
          {storages[i], offset, {copies[i].data + offset, std::min(read_size, sizes[i] - offset)}});
    bytes += sizes[i];
  }
  // Each thread takes a long stretch: where reads interleave, the kernel stops reading ahead.
  const std::uint64_t stretch =
      bytes > read_size ? std::clamp(bytes / thread_count(), read_size, 8 * read_size) : bytes;
  std::vector<std::size_t> starts{0};
  for (std::uint64_t i = 0, taken = 0; i < reads.size(); ++i) {
    taken += reads[i].out.size();
    if (taken < stretch && i + 1 < reads.size()) continue;
    starts.push_back(i + 1);
    taken = 0;
  }
  parallel_for(starts.size() - 1, bytes, [&](std::size_t part) {
    fill(std::span(reads).subspan(starts[part], starts[part + 1] - starts[part]));
  });
  // Only now, since a half-read copy must never be handed out.
  for (std::size_t i = 0; i < storages.size(); ++i)
    slot(storages[i]) = {std::move(copies[i].owner), copies[i].data, false};
}

void Source::prepare(std::span<const std::uint32_t> storages) {
  // Batches let the monitor run, which it must not do under the lock.
  std::uint64_t total = 0;
  for (const std::uint32_t storage : storages) total += description().storage(storage).size();
  for (std::uint64_t done = 0; !storages.empty();) {
    std::size_t count = 0;
    for (const std::uint64_t start = done; count < storages.size() && done - start < (256 << 20); ++count) {
      done += description().storages[storages[count]].size();
    }
    {
      const std::lock_guard lock(mutex_);
      prepare_locked(storages.first(count));
    }
    storages = storages.subspan(count);
    if (mode_ == Mode::copy) report_progress({"reading", done, total});
  }
}

void Source::fetch_entries(std::span<const std::uint32_t> entries) {
  std::vector<Range> ranges;
  ranges.reserve(entries.size());
  for (const std::uint32_t entry : entries)
    ranges.push_back(range_of(description().tensor(description().entry(entry).tensor())));
  fetch(ranges);
}

TensorView Source::view(std::uint32_t entry) {
  return view_of(entry, description().tensor(description().entry(entry).tensor()));
}

TensorView Source::copy_of(std::uint32_t entry) {
  const TensorRecord record = description().tensor(description().entry(entry).tensor());
  const auto read = [&] {
    const Range range = range_of(record);
    const Buffer memory = allocate(range.length, true);
    data(record.storage).read(range.offset, {memory.data, range.length});
    return TensorView(memory, 0, record.dtype, {record.shape.begin(), record.shape.end()});
  };
  const bool can_read = mode_ == Mode::copy && !is_remote() && is_contiguous(record.shape, record.strides);
  TensorView copy = can_read ? read() : view(entry).clone();
  copy.set_traits(traits_from(description().entries[entry].traits()));
  return copy;
}

TensorView Source::rows(std::uint32_t entry, std::int64_t begin, std::int64_t end) {
  TensorRecord record = description().tensor(description().entry(entry).tensor());
  const auto refuse = [&](const char* cause) {
    throw ArgumentError(cat("cannot take rows ", begin, " to ", end, " of ", quote(description().name(entry)),
                            ", whose shape is ", shape_text(record.shape), ": ", cause));
  };
  if (record.shape.empty() || begin < 0 || begin > end || end > record.shape[0])
    refuse("it has no such rows");
  Dims shape(record.shape.begin(), record.shape.end());
  shape[0] = end - begin;
  const std::int64_t bits =
      element_count(shape) > 0 ? begin * record.strides[0] * info(record.dtype).bits : 0;
  if (bits % 8 != 0 || !checked_nbytes(record.dtype, shape)) refuse("they do not fill whole bytes");
  record.offset += static_cast<std::uint64_t>(bits / 8);
  record.shape = shape;
  return view_of(entry, record);
}

TensorView Source::view_of(std::uint32_t entry, const TensorRecord& record) {
  const Description& model = description();
  if (is_remote()) fetch(std::array{range_of(record)});
  const fb::Storage& storage = model.storages[record.storage];
  Buffer buffer{nullptr, nullptr, storage.size(), mode_ != Mode::readonly,
                record.tied || storage.tensors() > 1};
  {
    const std::lock_guard lock(mutex_);
    const Slot& found = slot(record.storage);
    if (found.data == nullptr) prepare_locked({&record.storage, 1});
    buffer.owner = found.owner;
    buffer.data = found.data;
  }
  TensorView view(std::move(buffer), record.offset, record.dtype, {record.shape.begin(), record.shape.end()},
                  {record.strides.begin(), record.strides.end()});
  view.set_traits(traits_from(model.entries[entry].traits()));
  return view;
}

std::vector<std::span<const std::byte>> Source::mapped_ranges() {
  const std::lock_guard lock(mutex_);
  std::vector<std::span<const std::byte>> ranges;
  for (std::uint32_t storage = 0; storage < description().storages.size(); ++storage) {
    const Slot& found = slot(storage);
    if (!found.mapped) continue;
    const std::uint64_t size = description().storages[storage].size();
    // Neighbours less than a page apart make one range, and so one system call.
    const std::byte* end = ranges.empty() ? nullptr : ranges.back().data() + ranges.back().size();
    if (end != nullptr && found.data >= end && found.data - end < 4096) {
      ranges.back() = {ranges.back().data(), found.data + size};
    } else {
      ranges.emplace_back(found.data, size);
    }
  }
  return ranges;
}

void Source::prefetch() {
  if (is_remote()) {
    std::vector<Range> whole;
    for (std::uint32_t i = 0; i < description().storages.size(); ++i)
      whole.push_back({i, 0, description().storage(i).size()});
    return fetch(whole);
  }
  std::vector<std::uint32_t> all(description().storages.size() - description().files.size());
  std::iota(all.begin(), all.end(), 0);
  prepare(all);
  std::vector<std::span<const std::byte>> pieces;
  std::uint64_t total = 0;
  for (const std::span<const std::byte> range : mapped_ranges()) {
    for (std::uint64_t offset = 0; offset < range.size(); offset += read_size) {
      pieces.push_back(range.subspan(offset, std::min(read_size, range.size() - offset)));
    }
    total += range.size();
  }
  parallel_for(pieces.size(), total, [&](std::size_t i) {
    bring_in(pieces[i]);
    report_progress({"reading", total / pieces.size() * i, total});
  });
}

void Source::evict() {
  give_back(mapped_ranges());
}

}  // namespace mstore
