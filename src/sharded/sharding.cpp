#include "sharded/sharding.hpp"

#include <algorithm>

#include "model/catalog.hpp"

namespace mstore::sharded {

Sharding::Sharding(std::vector<std::uint32_t> ranks, Dims boxes)
    : ranks_(std::move(ranks)),
      boxes_(std::move(boxes)),
      size_(ranks_.empty() ? 0 : element_count(box(0).whole())),
      pieces_(chunk_count(size_)) {
  for (std::uint32_t shard = 0; shard < ranks_.size(); ++shard) {
    const Box block = box(shard);
    for (std::uint64_t begin = 0, end = 0, length = block.size(); begin < length; begin = end) {
      const std::uint64_t chunk = block.position(begin) / chunk_size;
      end = block.before(std::min((chunk + 1) * chunk_size, size_));
      pieces_[chunk].push_back({shard, ranks_[shard], begin, static_cast<std::uint32_t>(end - begin)});
    }
  }
  for (std::vector<Piece>& of_chunk : pieces_) std::ranges::stable_sort(of_chunk, {}, &Piece::rank);
}

void Sharding::encode(WireWriter& out) const {
  out.put_list(ranks_);
  out.put_list(boxes_);
}

Sharding Sharding::decode(WireReader& in) {
  return {in.get_list<std::uint32_t>(), in.get_list<std::int64_t>()};
}

DimsView Sharding::numbers(std::size_t shard) const {
  const std::size_t count = boxes_.size() / ranks_.size();
  return DimsView(boxes_).subspan(shard * count, count);
}

std::span<const Sharding::Piece> Sharding::pieces(std::size_t chunk, std::uint32_t rank) const {
  return std::ranges::equal_range(pieces_[chunk], rank, {}, &Piece::rank);
}

std::uint64_t Sharding::bytes_held(std::size_t chunk, std::uint32_t rank) const {
  std::uint64_t bytes = 0;
  for (const Piece& piece : pieces(chunk, rank)) bytes += piece.length;
  return bytes;
}

}  // namespace mstore::sharded
