#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/input.hpp"

// A JSON file whose "weight_map" gives the shard that holds each tensor.
namespace mstore {

bool looks_like_json(std::string_view bytes);

struct ShardIndex {
  /// Checks that every shard lies within the index's folder.
  ShardIndex(std::string_view text, const std::string& origin);

  Value document;
  /// Tensor and shard, in the order of the file.
  std::vector<std::pair<std::string, std::string>> weight_map;
};

/// The shards must hold exactly the tensors that the index gives them.
Contents read_sharded(const InputFile& index, Inputs& inputs);

}  // namespace mstore
