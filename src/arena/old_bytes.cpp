#include "arena/old_bytes.hpp"

#include <algorithm>

#include "os/direct.hpp"

namespace mstore {

std::span<const std::byte> OldBytes::mapped(const std::shared_ptr<const Segment>& segment,
                                            std::uint64_t offset, std::size_t length) {
  constexpr std::uint64_t reach = 64 << 20;
  constexpr std::size_t most_windows = 8;
  const std::lock_guard lock(mutex_);
  auto window = std::ranges::find_if(windows_, [&](const Window& held) {
    return held.segment == segment && offset >= held.start &&
           fits(offset - held.start, length, held.mapping->size());
  });
  if (window == windows_.end()) {
    if (windows_.size() == most_windows || !os::mapping_budget_allows(1)) return {};
    const std::uint64_t start = round_down(offset, chunk_size);
    const std::uint64_t end = std::min(round_up(offset + length + reach, chunk_size), segment->body_size());
    std::shared_ptr<os::Mapping> mapping;
    try {
      mapping = segment->map(start, end - start, os::Access::read_only);
    } catch (const std::exception&) {
      // Reading needs no addresses.
    }
    if (!mapping) return {};
    window = windows_.insert(windows_.end(), {segment, start, std::move(mapping)});
  }
  return window->mapping->bytes().subspan(offset - window->start, length);
}

std::span<const std::byte> OldBytes::view(const std::shared_ptr<const Segment>& segment, std::uint64_t offset,
                                          std::size_t length, std::vector<std::byte>& room) {
  constexpr std::size_t worth_mapping = 256 << 10;
  if (!segment->holds(offset, length)) return {};
  if (length >= worth_mapping) {
    // `populate` meets an I/O fault first, for which it would be a signal to touch them.
    const std::span<const std::byte> bytes = mapped(segment, offset, length);
    if (!bytes.empty() && (!direct_ || os::is_cached(bytes)) && os::populate(bytes)) return bytes;
  }
  try {
    if (const std::shared_ptr<const os::File> file = direct_ ? segment->file() : nullptr)
      return os::read_uncached(*file, offset, length, room);
    room.resize(std::max(room.size(), length));
    segment->read(offset, std::span(room).first(length));
    return std::span(room).first(length);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace mstore
