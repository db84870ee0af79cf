#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "mstore/dtype.hpp"

// Lossless codings of one chunk, as pure functions of bytes. Coded bytes say how they were coded. All of
// these are thread-safe.
namespace mstore::coding {

enum class Form : std::uint8_t {
  /// Nothing was written, since the chunk is best kept as it is.
  raw,
  alone,
  /// It cannot be decoded without its base.
  delta,
};

struct Coded {
  Form form = Form::raw;
  /// Below the chunk's size, unless it is raw.
  std::size_t size = 0;
};

/// Writes the smallest form that it finds to the start of `out`, which is as long as `chunk`. `base` is empty
/// or as long too; however unlike the chunk it is, the result is no larger than without it. `dtype` is only a
/// hint, and `uint8` suits files.
Coded encode(DType dtype, std::span<const std::byte> chunk, std::span<const std::byte> base,
             std::span<std::byte> out);

/// `out` has the chunk's length, and `base` is empty unless the form was a delta. `base` and `out` may be the
/// same memory. Trusts nothing: false if the bytes are malformed. Most damage decodes cleanly, so the caller
/// checks a hash.
[[nodiscard]] bool decode(std::span<const std::byte> coded, std::span<const std::byte> base,
                          std::span<std::byte> out);

/// How much of two chunks `distance` needs to see.
inline constexpr std::size_t sample_size = 1024;
/// Samples that are further apart are of tensors that have nothing to do with each other.
inline constexpr double related_distance = 0.6;

/// From 0 to 1. Up to `related_distance`, it is in proportion to the bits that a delta would have to hold,
/// and 0 for equal samples. Zeros and a constant show no kinship, so samples of nothing else are at 1 even if
/// they are equal. The samples are equally long, and from the same place in two chunks.
double distance(DType dtype, std::span<const std::byte> a, std::span<const std::byte> b);

}  // namespace mstore::coding
