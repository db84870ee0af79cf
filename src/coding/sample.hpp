#pragma once

#include <cstddef>
#include <span>

namespace mstore::coding {

/// Short stretches of elements from all over a chunk or a plane. Their places depend only on the count.
class Sample {
 public:
  static constexpr std::size_t stretch = 8;
  static constexpr std::size_t most = 1024;

  Sample(const std::byte* elements, std::size_t count, unsigned width);

  const std::byte* data() const { return bytes_; }
  std::size_t count() const { return count_; }

 private:
  std::size_t count_;
  std::byte bytes_[most * 8];
};

enum class Texture {
  /// Too evenly spread for Huffman coding to pay.
  random,
  uneven,
  /// With enough runs of one value that they are worth a search.
  runs,
};

/// Of the bytes that this is a sample of.
Texture texture_of(std::span<const std::byte> sample);

}  // namespace mstore::coding
