#include <algorithm>
#include <cstdint>
#include <cstring>

#include "coding/coding.hpp"
#include "coding/element.hpp"
#include "coding/paths.hpp"

// Two samples are related if their elements are nearer to those at the same place than to those a few places
// on. That holds whatever the dtype, the scale of the values, or the number of low bits that are noise.
namespace mstore::coding {
namespace {

/// Keeps the phase of interleaved data, and mostly the row.
constexpr std::size_t chance_offset = 8;
/// In bits an element. Fine-tunes save about 7, siblings 4 and strangers none; at 2 a delta begins to pay.
constexpr double related_saving = 2;
/// In standard deviations, since many strangers are tried.
constexpr std::int64_t significance = 4;

/// Finds the filler of a sample: its zeros of either sign, and its most common value.
class Filler {
 public:
  Filler(Element element, const std::byte* sample, std::size_t count) {
    std::uint16_t seen[256] = {};
    const std::uint64_t sign = element.is_float() ? std::uint64_t{1} << (element.bits() - 1) : 0;
    for (std::size_t i = 0; i < count; ++i) {
      std::uint64_t value = 0;
      for (unsigned k = 0; k < element.width; ++k) {
        value |= static_cast<std::uint64_t>(sample[i * element.width + k]) << (8 * k);
      }
      zero_[i] = (value & ~sign) == 0;
      // Values that collide only cost a few more elements.
      hashes_[i] = static_cast<std::uint8_t>(value * 0x9E3779B97F4A7C15 >> 56);
      if (!zero_[i]) ++seen[hashes_[i]];
    }
    const std::uint16_t* commonest = std::max_element(seen, seen + 256);
    if (*commonest > 1 + count / 16) common_ = static_cast<int>(commonest - seen);
  }

  bool at(std::size_t i) const { return zero_[i] || hashes_[i] == common_; }

 private:
  bool zero_[sample_size];
  std::uint8_t hashes_[sample_size];
  int common_ = -1;
};

}  // namespace

double distance(DType dtype, std::span<const std::byte> a, std::span<const std::byte> b) {
  const Element element = Element::of(dtype);
  const unsigned width = element.width;
  const Kernels& kernels = fastest_kernels()(width, element.is_float());
  const std::size_t all = std::min({a.size(), b.size(), sample_size}) / width;

  const Filler filler_a(element, a.data(), all);
  const Filler filler_b(element, b.data(), all);
  std::byte ours[sample_size];
  std::byte theirs[sample_size + 8 * chance_offset];
  std::size_t count = 0;
  for (std::size_t i = 0; i < all; ++i) {
    if (filler_a.at(i) || filler_b.at(i)) continue;
    std::memcpy(ours + count * width, a.data() + i * width, width);
    std::memcpy(theirs + count++ * width, b.data() + i * width, width);
  }
  if (count < 2) return 1;
  const std::size_t offset = count > 2 * chance_offset ? chance_offset : 1;
  std::memcpy(theirs + count * width, theirs, offset * width);

  std::uint8_t lengths[sample_size];
  std::uint8_t by_chance[sample_size];
  kernels.bit_lengths(ours, theirs, count, lengths);
  kernels.bit_lengths(ours, theirs + offset * width, count, by_chance);
  std::int64_t chance_bits = 0;
  std::int64_t saved = 0;
  std::int64_t squares = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const int saving = by_chance[i] - lengths[i];
    chance_bits += by_chance[i];
    saved += saving;
    squares += saving * saving;
  }
  if (saved <= 0) return 1;

  // Narrow elements do not have two bits to save.
  const double needed =
      std::min(related_saving * static_cast<double>(count), static_cast<double>(chance_bits) / 4);
  const bool significant = saved == chance_bits || saved * saved >= significance * significance * squares;
  if (static_cast<double>(saved) < needed || !significant) {
    return 1 - (1 - related_distance) * std::min(static_cast<double>(saved) / needed, 1.0) / 2;
  }
  kernels.bit_lengths(a.data(), b.data(), all, lengths);
  std::size_t bits = 0;
  for (std::size_t i = 0; i < all; ++i) bits += lengths[i];
  return related_distance * static_cast<double>(bits) / static_cast<double>(all * element.bits());
}

}  // namespace mstore::coding
