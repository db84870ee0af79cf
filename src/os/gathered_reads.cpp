#include "os/gathered_reads.hpp"

#include <algorithm>
#include <climits>

namespace mstore::os {

void GatheredReads::add(const File& file, std::uint64_t offset, std::span<std::byte> out) {
  constexpr std::uint64_t widest_gap = 64 << 10;
  if (out.empty()) return;
  const bool follows = &file == file_ && offset >= end_ &&
                       offset - end_ <= std::min<std::uint64_t>(widest_gap, out.size() + 4096);
  if (!follows || pieces_.size() + 2 > IOV_MAX) flush();
  if (pieces_.empty()) {
    file_ = &file;
    start_ = offset;
  } else if (offset > end_) {
    discarded_.resize(widest_gap);
    pieces_.push_back({discarded_.data(), offset - end_});
  }
  pieces_.push_back({out.data(), out.size()});
  end_ = offset + out.size();
}

void GatheredReads::flush() {
  if (pieces_.empty()) return;
  file_->read(start_, pieces_);
  pieces_.clear();
}

}  // namespace mstore::os
