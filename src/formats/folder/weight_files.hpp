#pragma once

#include <cstdint>
#include <optional>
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
  };

  Kind kind = Kind::other;
  /// Lower is preferred.
  std::size_t rank = 0;
};

/// Looks inside a file only if its extension is also used for other things.
FileRole role_of(const std::string& path);
/// For a file that is not here. One that is named as weights is taken to be.
FileRole role_by_name(const std::string& path);

/// "model" for "model.safetensors" and for "model.safetensors.index.json".
std::string_view weights_stem(std::string_view name);

/// The safetensors file that an export writes in place of this file or shard, or this index's weights.
std::string safetensors_name(std::string_view path);

/// "model" for "model-00001-of-00002.gguf". Empty unless it is named as one of several parts.
std::optional<std::string> stem_of_whole(std::string_view name);

}  // namespace mstore
