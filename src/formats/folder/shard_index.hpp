#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/io/input.hpp"

// A JSON file whose "weight_map" gives the shard that holds each tensor.
namespace mstore {

bool looks_like_json(Stretch bytes);

class ShardIndex {
 public:
  /// Tensor and shard, in the order of the file.
  using WeightMap = std::vector<std::pair<std::string, std::string>>;

  /// Checks that every shard lies within the index's folder. `text` must outlive this.
  ShardIndex(std::string_view text, const std::string& origin);

  const WeightMap& weight_map() const { return weight_map_; }
  /// The text with another weight map and total. It keeps its bytes if they change nothing.
  std::string with_shards(const WeightMap& shards, std::optional<std::uint64_t> total_size = {}) const;

 private:
  std::string_view text_;
  Value document_;
  WeightMap weight_map_;
};

/// Gives what the shards hold, and warns where the index says otherwise.
Contents read_sharded(const InputFile& index, Inputs& inputs);

}  // namespace mstore
