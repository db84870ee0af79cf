#include "coding/sample.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace mstore::coding {

Sample::Sample(const std::byte* elements, std::size_t count, unsigned width)
    : count_(std::clamp<std::size_t>(count / 128 / stretch * stretch, most / 4, most)) {
  if (count <= count_) {
    count_ = count;
    std::copy_n(elements, count * width, bytes_);
    return;
  }
  const std::size_t stretches = count_ / stretch;
  const std::size_t stride = count / stretches;
  // Even steps could keep to one column of a matrix.
  std::uint32_t jitter = 0;
  for (std::size_t i = 0; i < stretches; ++i) {
    jitter = jitter * 1664525 + 1013904223;
    const std::size_t first = i * stride + (std::uint64_t{jitter} * (stride - stretch + 1) >> 32);
    for (unsigned word = 0; word < width; ++word) {
      std::memcpy(bytes_ + (i * width + word) * stretch, elements + first * width + word * stretch, stretch);
    }
  }
}

Texture texture_of(std::span<const std::byte> sample) {
  const std::byte* bytes = sample.data();
  const std::size_t size = sample.size();
  std::uint16_t seen[256] = {};
  std::size_t equal_pairs = 0;
  for (std::size_t i = 0; i < size; ++i) equal_pairs += seen[static_cast<std::uint8_t>(bytes[i])]++;
  // Of random bytes, a pair in 256 is equal. A fifth more would save about 2%, and 68 / size more is three
  // standard deviations.
  if (size < 2 || 5120 * equal_pairs <= (size - 1) * (12 * size + 680)) return Texture::random;

  const std::size_t stretches = size / Sample::stretch;
  std::size_t level = 0;
  for (const std::byte* at = bytes; at != bytes + stretches * Sample::stretch; at += Sample::stretch) {
    level += std::memcmp(at, at + 1, Sample::stretch - 1) == 0;
  }
  // Short runs that come by chance pay only where there is little else.
  const std::size_t commonest = *std::max_element(seen, seen + 256);
  std::uint64_t by_chance = stretches << 16;
  for (std::size_t i = 0; i < Sample::stretch; ++i) by_chance = by_chance * commonest / size;
  const bool pays = 3 * level > 2 * stretches || level > (by_chance >> 15) + stretches / 32;
  return pays ? Texture::runs : Texture::uneven;
}

}  // namespace mstore::coding
