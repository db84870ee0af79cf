#include "sharded/shard_lists.hpp"

#include <algorithm>
#include <array>

#include "base/digest.hpp"

namespace mstore::sharded {
namespace {

/// The sum, over a block, of a weight for each position that is as good as random. So the sums of blocks add
/// up to the whole's only if they have each position once.
std::uint64_t weigh(DimsView offsets, DimsView lengths) {
  std::uint64_t weight = 1;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const auto up_to = [&](std::int64_t position) {
      const std::array point{static_cast<std::int64_t>(i), position};
      // The position keeps a low bit in most of the factors, so that their product does not lose all of its.
      return Digest::of(std::as_bytes(std::span(point))).low * 2 + static_cast<std::uint64_t>(position);
    };
    weight *= up_to(offsets[i] + lengths[i]) - up_to(offsets[i]);
  }
  return weight;
}

void require_exact_cover(const std::string& name, std::span<const Box> boxes, std::uint64_t size) {
  std::uint64_t bytes = 0;
  std::uint64_t weight = 0;
  for (const Box& box : boxes) {
    bytes += box.size();
    weight += weigh(box.offsets(), box.lengths());
  }
  if (bytes != size) {
    throw ArgumentError(cat("the shards of ", quote(name), " have ", bytes, " bytes, and the whole has ",
                            size, "; every rank that holds a part must take part in the save"));
  }
  if (bytes == 0) return;
  const DimsView whole = boxes[0].whole();
  if (weight != weigh(Dims(whole.size()), whole))
    throw ArgumentError(cat("the shards of ", quote(name), " overlap, and leave a gap"));
}

}  // namespace

ShardLists::Id ShardLists::intern(Entry entry) {
  const auto [known, fresh] = ids_.try_emplace(std::move(entry), static_cast<Id>(entries_.size() + 1));
  if (fresh) entries_.push_back(&known->first);
  return known->second;
}

ShardLists::Id ShardLists::join(Id first, Id second) {
  if (first == empty) return second;
  return second == empty ? first : intern(Halves{first, second});
}

void ShardLists::encode(WireWriter& out) const {
  out.put<std::uint64_t>(entries_.size());
  for (const Entry* entry : entries_) {
    out.put(std::holds_alternative<Shard>(*entry));
    if (const auto* shard = std::get_if<Shard>(entry)) {
      out.put(shard->first);
      out.put_list(shard->second);
    } else {
      out.put(std::get<Halves>(*entry).first);
      out.put(std::get<Halves>(*entry).second);
    }
  }
}

std::vector<ShardLists::Id> ShardLists::merge(WireReader& in) {
  std::vector<Id> ids{empty};
  for (auto count = in.get<std::uint64_t>(); count > 0; --count) {
    ids.push_back(in.get<bool>() ? intern(Shard{in.get<std::uint32_t>(), in.get_list<std::int64_t>()})
                                 : intern(Halves{ids.at(in.get<Id>()), ids.at(in.get<Id>())}));
  }
  return ids;
}

std::vector<const ShardLists::Shard*> ShardLists::shards_in(Id list) const {
  std::vector<const Shard*> shards;
  if (list == empty) return shards;
  for (std::vector<Id> pending{list}; !pending.empty();) {
    const Entry& entry = *entries_[pending.back() - 1];
    pending.pop_back();
    if (const auto* halves = std::get_if<Halves>(&entry)) {
      pending.insert(pending.end(), {halves->second, halves->first});
    } else {
      shards.push_back(&std::get<Shard>(entry));
    }
  }
  return shards;
}

Sharding ShardLists::sharding(Id list, const std::string& name, std::uint64_t size) const {
  std::vector<const Shard*> shards = shards_in(list);
  std::ranges::stable_sort(shards, {}, &Shard::second);
  shards.erase(std::ranges::unique(shards, {}, &Shard::second).begin(), shards.end());
  std::vector<Box> boxes;
  std::vector<std::uint32_t> ranks;
  Dims numbers;
  for (const Shard* shard : shards) {
    boxes.emplace_back(shard->second);
    ranks.push_back(shard->first);
    numbers.insert(numbers.end(), shard->second.begin(), shard->second.end());
  }
  require_exact_cover(name, boxes, size);
  return {std::move(ranks), std::move(numbers)};
}

}  // namespace mstore::sharded
