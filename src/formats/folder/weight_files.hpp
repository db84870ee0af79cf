#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

// Telling a folder's weights from its other files.
namespace mstore {

struct FileRole {
  enum class Kind : std::uint8_t {
    /// Attached.
    other,
    /// Taken if no other weights in its folder rank before it, and otherwise skipped.
    weights,
    /// Weights that mstore cannot read. Skipped, never attached.
    unreadable,
    /// Such as "stats.npz" or "best.pt": the weights if there are no others, and otherwise attached.
    possible_weights,
    /// Of a torch.distributed.checkpoint: the weights if there are no sure ones, and otherwise attached.
    checkpoint_metadata,
    checkpoint_part,
  };

  bool is_of_checkpoint() const { return kind == Kind::checkpoint_metadata || kind == Kind::checkpoint_part; }

  Kind kind = Kind::other;
  /// Lower is preferred.
  std::size_t rank = 0;
};

/// Looks inside a file only if its extension is also used for other things.
FileRole role_of(const std::string& path);
/// For a file that is not here. One that is named as weights is taken to be.
FileRole role_by_name(const std::string& path);

enum class Library : std::uint8_t { none, transformers, diffusers, peft };

/// What the name of a weight file, a shard or a shard index says.
struct WeightsName {
  /// `path` has an extension that `formats` lists.
  static WeightsName of(std::string_view path);

  /// The library that looks for this name, or for it with `variant=`.
  Library library() const;
  bool is_variant() const { return stem.find('.') != std::string::npos; }
  /// The stem less its precision or variant: "model" for "model.ema" and "model_int8".
  std::string base() const;
  /// The same for one model's weights in every format and precision. `stems` are all those in its folder.
  std::string identity(const std::set<std::string>& stems) const;
  /// A GGUF model's projector or importance matrix.
  bool is_auxiliary() const;

  /// "model.fp16" for "model.safetensors.index.fp16.json" and "model.fp16-00001-of-00002.safetensors".
  std::string stem;
  std::string extension;
  /// Its place in `formats`.
  std::size_t format = 0;
  bool is_index = false;
  /// How many shards or parts there are, if it is named as one.
  std::uint64_t parts = 0;
  /// It holds one rank's pieces of the tensors of such a shard.
  bool is_rank_shard = false;
};

/// The parts of one model may mix safetensors and PyTorch. Weights in any other format are a conversion.
bool is_same_family(std::size_t format, std::size_t other);

/// Whether `path` is named as external data of the ONNX file `model`.
bool is_data_of(const std::string& path, const std::string& model);

/// The name under which the library looks for the index of the shards of `file`.
std::string index_name_for(const std::string& file);

/// "model" for "model.safetensors" and for "model.safetensors.index.json".
std::string weights_stem(std::string_view name);

/// The safetensors file that an export writes in place of this file or shard, or this index's weights.
std::string safetensors_name(std::string_view path);

/// "model" for "model-00001-of-00002.gguf". Empty unless it is named as one of several parts.
std::optional<std::string> stem_of_whole(std::string_view name);

}  // namespace mstore
