#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "os/context.hpp"
#include "sharded/sharding.hpp"

namespace mstore::sharded {

/// How far a target lets a model's chunks be scattered.
struct Allowance {
  /// Those of a store, for a model of this size, with room left for what it shares with earlier versions.
  static Allowance of_store(std::uint64_t bytes, const Environment& environment);

  std::size_t writers = SIZE_MAX;
  /// Neighbouring chunks of a storage that different ranks store.
  std::size_t run_breaks = SIZE_MAX;
};

/// What the coordinator tells every rank alike, and from which each works out its own part.
struct Plan {
  struct Storage {
    /// See `OwnShards`.
    std::string key;
    DType dtype;
    std::uint32_t sharding;
  };

  void encode(WireWriter& out) const;
  static Plan decode(WireReader& in);

  const Sharding& sharding_of(std::size_t storage) const { return shardings[storages[storage].sharding]; }
  std::uint64_t bytes() const;
  std::size_t chunks() const;

  /// In the catalog's order.
  std::vector<Storage> storages;
  std::vector<Sharding> shardings;
  Allowance allowance;
};

}  // namespace mstore::sharded
