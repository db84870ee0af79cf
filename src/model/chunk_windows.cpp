#include "model/chunk_windows.hpp"

#include <algorithm>
#include <utility>

namespace mstore {

void ChunkWindows::want(const Source::Range& range, bool in_order) {
  const auto [turn, fresh] = turn_of_storage_.try_emplace(range.storage, wanted_.size());
  if (fresh) wanted_.push_back({range.storage});
  wanted_[turn->second].ranges.push_back(range);
  wanted_[turn->second].in_order &= in_order;
}

void ChunkWindows::read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const Chunk chunk{storage, offset / chunk_size};
    const std::span<std::byte> part = out.first(std::min(out.size(), chunk_size - offset % chunk_size));
    if (const std::shared_ptr<const Fetched> fetched = holding(chunk)) {
      std::memcpy(part.data(), fetched->chunks.at(chunk).data() + offset % chunk_size, part.size());
    } else {
      source_->read_unchecked(storage, offset, part);
    }
    offset += part.size();
    out = out.subspan(part.size());
  }
}

void ChunkWindows::plan() {
  std::uint64_t bytes = window_size_;
  for (Wanted& wanted : std::exchange(wanted_, {})) {
    std::ranges::sort(wanted.ranges, {}, &Source::Range::offset);
    const std::uint64_t size = source_->description().storage(wanted.storage).size();
    std::uint64_t next = 0;
    for (const Source::Range& range : wanted.ranges) {
      for (auto index = std::max(next, range.offset / chunk_size);
           index < chunk_count(range.offset + range.length); ++index) {
        if (bytes >= window_size_ && (wanted.in_order || next == 0)) {
          windows_.emplace_back();
          bytes = 0;
        }
        windows_.back().push_back({wanted.storage, index * chunk_size, chunk_length(size, index)});
        window_of_[{wanted.storage, index}] = windows_.size() - 1;
        bytes += windows_.back().back().length;
        next = index + 1;
      }
    }
  }
}

/// Null for a chunk that was not wanted.
std::shared_ptr<const ChunkWindows::Fetched> ChunkWindows::holding(const Chunk& chunk) {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  plan();
  const auto window = window_of_.find(chunk);
  if (window == window_of_.end()) return nullptr;
  for (const std::shared_ptr<const Fetched>& fetched : kept_) {
    if (fetched->window == window->second) return fetched;
  }
  if (kept_.size() == 2) kept_.pop_front();
  try {
    return kept_.emplace_back(fetch(window->second));
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

std::shared_ptr<const ChunkWindows::Fetched> ChunkWindows::fetch(std::size_t window) const {
  auto fetched = std::make_shared<Fetched>(Fetched{window});
  // Every entry is made first, so that the threads below change only their own.
  for (const Source::Range& range : windows_[window])
    fetched->chunks.try_emplace({range.storage, range.offset / chunk_size});
  source_->stream(windows_[window],
                  [&](std::uint32_t storage, std::uint64_t offset, std::span<const std::byte> bytes) {
                    fetched->chunks.at({storage, offset / chunk_size}).assign(bytes.begin(), bytes.end());
                  });
  return fetched;
}

}  // namespace mstore
