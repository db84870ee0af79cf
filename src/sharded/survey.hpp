#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model/storage_data.hpp"
#include "sharded/offer.hpp"
#include "sharded/shares.hpp"

namespace mstore::sharded {

/// The coordinator's picture of the whole tree, put together from the ranks' offers. A dict's keys are in the
/// order in which they were first offered.
class Survey {
 public:
  /// Reads the rest of `in`.
  void add(std::uint32_t rank, WireReader& in);

  /// Its tensors only stand for the whole ones. Those that are tied on every rank are tied. Throws unless
  /// each one's shards make it up exactly.
  Value tree();
  /// Once, for a storage that a description of `tree` has.
  static Sharding take_sharding(const StorageData& storage);
  /// The flat names of the values that some ranks hold otherwise than the one that gives them.
  std::vector<std::string> disputed() const;

 private:
  struct Whole;
  struct Node {
    enum class Kind : std::uint8_t { unknown, dict, list, value };
    Kind kind = Kind::unknown;
    std::map<Key, Node*> by_key;
    std::vector<std::pair<Key, Node*>> children;

    /// A value's. `encoded` is empty until a rank gives it.
    std::string name;
    std::string encoded;
    std::vector<std::shared_ptr<Whole>> tensors;
    Digest fingerprint;
    Digest sample;
    bool is_disputed = false;
  };

  Node& node_at(const TreePath& path);
  void add_item(std::uint32_t rank, Offer::Item item, std::vector<Whole*>& numbered);
  std::optional<Value> value_of(const Node& node);

  /// The first is the root.
  std::deque<Node> nodes_{1};
};

}  // namespace mstore::sharded
