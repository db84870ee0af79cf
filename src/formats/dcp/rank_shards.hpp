#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "formats/dcp/absent_ranks.hpp"
#include "formats/dcp/mosaic.hpp"

// The safetensors files that each rank writes through `HuggingFaceStorageWriter`. They give each piece's
// offsets, and nothing gives the whole's shape.
namespace mstore::dcp {

/// In a file's metadata, it gives the offsets.
inline constexpr const char* sharding_key = "DCP_SHARDING_INFO";

/// What "shard-00002-model-00001-of-00003.safetensors" says. Each number counts from 1.
struct RankShardName {
  static std::optional<RankShardName> of(std::string_view path);

  std::uint64_t rank = 0;
  std::uint64_t file = 0;
  std::uint64_t files = 0;
};

struct RankShard {
  std::vector<std::pair<std::string, Piece>> pieces;
  /// Less what says where the pieces lie.
  Dict metadata;
};

/// The writer puts values that are not tensors first, each as `torch.save` would, and records no names for
/// them. This warns of those, and gives where the safetensors starts. It is 0 for any other file.
std::uint64_t pass_nameless_values(const InputFile& input);

/// From the safetensors that starts at `start`, and ends with the file.
RankShard read_pieces(const InputFile& input, std::uint64_t start);

/// Whole tensors from all these files.
Contents read_rank_shards(const std::vector<std::string>& paths, const Witnesses& witnesses, Inputs& inputs);

/// Warns if a safetensors file that is being read by itself holds pieces of tensors.
void name_lone_shard(const std::string& path, const Contents& contents);

}  // namespace mstore::dcp
