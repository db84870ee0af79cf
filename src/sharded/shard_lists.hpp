#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "sharded/sharding.hpp"

namespace mstore::sharded {

/// The lists of shards that ranks have of their tensors. A list is one shard or two lists, and each is kept
/// once, so a further layer that is sharded like the last adds nothing.
class ShardLists {
 public:
  using Id = std::uint32_t;
  static constexpr Id empty = 0;

  ShardLists() = default;
  ShardLists(ShardLists&&) = default;
  ShardLists& operator=(ShardLists&&) = default;

  /// See `Box`.
  Id single(std::uint32_t rank, Dims box) { return intern(Shard{rank, std::move(box)}); }
  Id join(Id first, Id second);

  void encode(WireWriter& out) const;
  /// Adds another's lists, and returns the id that each has here.
  std::vector<Id> merge(WireReader& in);

  /// Replicas count once. Throws unless the shards make up `size` bytes exactly.
  Sharding sharding(Id list, const std::string& name, std::uint64_t size) const;

 private:
  using Shard = std::pair<std::uint32_t, Dims>;
  using Halves = std::pair<Id, Id>;
  using Entry = std::variant<Shard, Halves>;

  Id intern(Entry entry);
  std::vector<const Shard*> shards_in(Id list) const;

  std::map<Entry, Id> ids_;
  /// By id, less one.
  std::vector<const Entry*> entries_;
};

}  // namespace mstore::sharded
