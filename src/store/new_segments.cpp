#include "store/new_segments.hpp"

#include <algorithm>
#include <cerrno>

#include "base/text.hpp"
#include "os/direct.hpp"

namespace mstore {

void NewSegments::add(WrittenSegment segment) {
  // The disk has long had the oldest one, so its sync costs little.
  constexpr std::size_t most_open = 32;
  positions_[segment.id] = segments_.size();
  segments_.push_back(std::move(segment));
  if (segments_.size() - synced_ > most_open) sync_next();
}

void NewSegments::read(const Location& location, std::span<std::byte> out) const {
  const std::size_t position = positions_.at(location.segment);
  const os::File& file = segments_[position].staged.file();
  const auto read_from = [&](const os::File& open) {
    if (!direct_) return open.read(location.offset, out);
    std::vector<std::byte> room;
    std::ranges::copy(os::read_uncached(open, location.offset, out.size(), room), out.begin());
  };
  position < synced_ ? read_from(os::File::open(file.path())) : read_from(file);
}

void NewSegments::sync_next() {
  segments_[synced_].staged.sync();
  // Its header went through the cache.
  if (direct_) segments_[synced_].staged.file().drop_cache(0, 0);
  segments_[synced_++].staged.close();
}

void NewSegments::sync() {
  while (synced_ < segments_.size()) sync_next();
}

std::future<void> NewSegments::publish(Index& index) {
  if (segments_.empty()) return std::async(std::launch::deferred, [] {});
  sync();
  const std::int64_t before = index.arena_stamp();
  try {
    for (WrittenSegment& segment : segments_) segment.staged.publish();
  } catch (const SystemError& error) {
    if (error.code() != ENOENT) throw;
    throw ConflictError(cat("files were deleted from ", quote(store_.root()),
                            " while they were being written; nothing was saved, so try again"));
  }
  const auto policy = segments_[0].chunks.size() > 1000 ? std::launch::async : std::launch::deferred;
  return std::async(policy, [this, &index, before, after = index.arena_stamp()] {
    index.record(segments_, before, after);
  });
}

}  // namespace mstore
