#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/digest.hpp"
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

/// A rank's holdings as the coordinator learns of them: all but their tensors' bytes.
struct Offer {
  struct Tensor {
    DType dtype = DType::uint8;
    TensorTraits traits;
    Dims shape;
    /// See `Box`.
    Dims box;
    /// The number of the first of this rank's tensors that is the same memory, in the same position.
    std::uint32_t original = 0;
  };
  struct Item {
    TreePath path;
    bool is_replica = false;
    bool is_shard = false;
    /// Of a whole value, and of the start of its tensors; for a part of a tensor, zero.
    Digest fingerprint;
    /// Of more of those tensors. Zero too if one is on a device, where each read is a round trip.
    Digest sample;
    /// Empty for a replica. See `decode_value`.
    std::string value;
    std::vector<Tensor> tensors;
  };

  /// Adds the holdings' tensors to `tensors`, in the order that numbers them.
  static void encode(WireWriter& out, std::span<const Holding> holdings, std::vector<TensorView>& tensors);
  /// One item after another.
  static Item decode_item(WireReader& in);
  /// `make_tensor` takes a position in the item's tensors.
  static Value decode_value(std::string_view value, const std::function<Value(std::uint32_t)>& make_tensor);
};

}  // namespace mstore::sharded
