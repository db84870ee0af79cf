#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/digest.hpp"
#include "sharded/shard_lists.hpp"
#include "sharded/wire.hpp"
#include "tree/encoder.hpp"

namespace mstore::sharded {

/// The keys that lead to a value. Text is a dict's key, and a number a list's position.
using TreePath = std::vector<Key>;

/// As a flat name.
std::string path_text(const TreePath& path);

/// What one rank holds of the tree at one path.
struct Holding {
  /// Where a shard lies in its whole tensor.
  struct Position {
    Dims whole;
    Dims offsets;
  };

  TreePath path;
  /// A shard; or, with no position, any value, whose tensors are whole.
  Value value;
  std::optional<Position> position;
  /// It is a replica of what another rank gives. It still shows the tree's order, ties and disagreements.
  bool is_replica = false;
};

/// The shards that a rank gives.
class OwnShards {
 public:
  /// What every rank calls a tensor of the value at `path`.
  static std::string key(const TreePath& path, std::uint64_t position);

  void add(std::string key, Dims box, const TensorView& shard);
  const TensorView* find(const std::string& key, DimsView box) const;

 private:
  std::map<std::pair<std::string, Dims>, TensorView> shards_;
};

/// What one rank holds, or several do: all but their tensors' bytes.
struct Offer {
  static constexpr std::uint32_t no_original = UINT32_MAX;

  struct Tensor {
    // Of the whole.
    DType dtype = DType::uint8;
    TensorTraits traits;
    Dims shape;
    /// Those that are given.
    ShardLists::Id shards = ShardLists::empty;
    /// How many shards there are that are not empty, replicas too.
    std::uint64_t holders = 0;
    /// Among the offer's tensors, the first that is the same memory, in the same position, for each holder.
    std::uint32_t original = no_original;
  };
  struct Item {
    TreePath path;
    bool is_shard = false;
    /// Some ranks hold it otherwise than others.
    bool is_disputed = false;
    /// Of a whole value, and of the start of its tensors; for a part of a tensor, zero.
    Digest fingerprint;
    /// Of more of those tensors. Zero too if one is on a device, where each read is a round trip.
    Digest sample;
    /// Empty for a replica. See `decode_value`.
    std::string value;
    /// The rank that gives it.
    std::uint32_t giver = 0;
    std::vector<Tensor> tensors;
  };

  static Offer of(std::uint32_t rank, std::span<const Holding> holdings, ShardLists& lists, OwnShards& own);
  void encode(WireWriter& out, const ShardLists& lists) const;
  /// Reads the rest of `in`, and adds its lists to these.
  static Offer decode(WireReader& in, ShardLists& lists);
  /// `make_tensor` takes a position in the item's tensors.
  static Value decode_value(std::string_view value, const std::function<Value(std::uint32_t)>& make_tensor);

  std::vector<Item> items;
};

}  // namespace mstore::sharded
