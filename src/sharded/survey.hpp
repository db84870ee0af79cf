#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/storage_data.hpp"
#include "sharded/offer.hpp"
#include "sharded/plan.hpp"

namespace mstore::sharded {

/// A picture of the tree, put together from offers. A dict's keys are in the order in which they were first
/// offered. It has each tensor once, however many ranks hold a part.
class Survey {
 public:
  void add(std::uint32_t rank, std::span<const Holding> holdings, OwnShards& own);
  /// Reads the rest of `in`.
  void merge(WireReader& in);
  /// As one offer for all its ranks.
  void encode(WireWriter& out) const;

  /// Its tensors only stand for the whole ones. Those that are tied on every rank are tied. Throws unless
  /// each one's shards make it up exactly.
  Value tree();
  /// Once, for the storages of a description of `tree`.
  Plan plan(std::span<const StorageData> storages);
  /// The flat names of the values that some ranks hold otherwise than the one that gives them.
  std::vector<std::string> disputed() const;

 private:
  struct Whole;
  struct Node {
    enum class Kind : std::uint8_t { unknown, dict, list, value };
    Kind kind = Kind::unknown;
    std::map<Key, Node*> by_key;
    std::vector<std::pair<Key, Node*>> children;

    /// A value's, but for its tensors.
    Offer::Item item;
    std::vector<std::shared_ptr<Whole>> tensors;
  };

  Node& node_at(const TreePath& path);
  void add(Offer offer);
  void add_item(Node& node, Offer::Item item, std::span<Whole* const> numbered);
  std::uint32_t number_sharding(const Whole& whole, const TreePath& path);
  std::optional<Value> value_of(const Node& node);

  /// The first is the root.
  std::deque<Node> nodes_{1};
  ShardLists lists_;
  /// Those of `tree`, and where each list's is.
  std::vector<Sharding> shardings_;
  std::map<std::pair<ShardLists::Id, std::uint64_t>, std::uint32_t> sharding_numbers_;
};

}  // namespace mstore::sharded
