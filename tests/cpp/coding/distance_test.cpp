#include <gtest/gtest.h>

#include "chunks.hpp"
#include "coding/coding.hpp"

namespace mstore::test {
namespace {

using coding::related_distance;
using coding::sample_size;

constexpr DType weight_types[] = {DType::float64, DType::float32, DType::bfloat16, DType::float16,
                                  DType::int8};

double apart(DType dtype, const Weights& a, const Weights& b) {
  return coding::distance(dtype, a.as(dtype, sample_size), b.as(dtype, sample_size));
}

TEST(Distance, TellsFineTunesFromStrangers) {
  for (const DType dtype : weight_types) {
    for (std::uint64_t seed = 0; seed < 50; ++seed) {
      EXPECT_EQ(apart(dtype, {seed}, {seed}), 0);
      EXPECT_LT(apart(dtype, {seed}, {seed, 2e-3}), related_distance) << info(dtype).name;
      EXPECT_GT(apart(dtype, {seed}, {seed + 1}), related_distance) << info(dtype).name;
      EXPECT_LE(apart(dtype, {seed}, {seed + 1}), 1);
    }
  }
}

TEST(Distance, RanksCheckpointsThatDifferOnlyInTheirLowBits) {
  double nearer = 0;
  for (const double moved : {1e-9, 1e-8, 2e-8, 1e-7, 1e-5, 1e-3}) {
    const double further = apart(DType::float32, {}, {.moved = moved});
    EXPECT_GT(further, nearer) << moved;
    nearer = further;
  }
}

TEST(Distance, SeesNoKinshipInSharedZerosOrAConstant) {
  for (const DType dtype : weight_types) {
    const auto element = coding::Element::of(dtype);
    const std::size_t count = sample_size / element.width;
    for (const double filler : {0.0, -0.0, 0.1}) {
      for (const std::size_t filled : {count / 2, count * 3 / 4, count - 3, count}) {
        const auto sample = [&](const Weights& weights) {
          Chunk bytes = weights.as(dtype, sample_size);
          const std::uint64_t bits = bits_as(element, filler);
          for (std::size_t i = 0; i < filled; ++i) {
            std::memcpy(bytes.data() + i * 37 % count * element.width, &bits, element.width);
          }
          return bytes;
        };
        EXPECT_GT(coding::distance(dtype, sample({1}), sample({2})), related_distance);
        if (filled == count / 2) {
          EXPECT_LT(coding::distance(dtype, sample({1}), sample({1, 1e-4})), related_distance);
        }
      }
    }
  }
}

TEST(Distance, TakesSamplesOfAnyLength) {
  for (const DTypeInfo& type : dtypes()) {
    for (const std::size_t size : {0U, 1U, 2U, 7U, 17U, 33U, 1023U, 5000U}) {
      EXPECT_GT(coding::distance(type.dtype, Dice(1).noise(size), Dice(2).noise(size)), related_distance);
    }
  }
}

}  // namespace
}  // namespace mstore::test
