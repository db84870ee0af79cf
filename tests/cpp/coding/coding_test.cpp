#include "coding/coding.hpp"

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <thread>

#include "../support/support.hpp"
#include "chunks.hpp"
#include "coding/format.hpp"
#include "coding/paths.hpp"

namespace mstore::test {
namespace {

using coding::Coding;
using coding::Form;

/// One for each kind of element.
constexpr DType kinds_of_element[] = {DType::uint8,    DType::int16,       DType::uint32,
                                      DType::int64,    DType::float8_e5m2, DType::float16,
                                      DType::bfloat16, DType::float32,     DType::float64};

struct Trip {
  Form form = Form::raw;
  Coding coding{};
  std::size_t size = 0;
};

/// Both sets of kernels must give the same bytes, and decode them, beside the base and over it.
Trip round_trip(DType dtype, const Chunk& original, const Chunk& base = {}) {
  const std::string what =
      std::string(info(dtype).name) + " of " + std::to_string(original.size()) + " bytes";
  const auto equal = [](const Chunk& a, const Chunk& b, std::size_t size) {
    return std::memcmp(a.data(), b.data(), size) == 0;
  };
  Chunk fast(original.size());
  Chunk portable(original.size());
  const coding::Coded coded = coding::encode(dtype, original, base, fast);
  const coding::Coded again = coding::encode_with(coding::kernels_baseline, dtype, original, base, portable);
  require(coded.form == again.form && coded.size == again.size && equal(fast, portable, coded.size),
          "the paths differ on " + what);
  if (coded.form == Form::raw) return {.size = original.size()};
  require(coded.size < original.size(), "no saving on " + what);

  const Chunk bytes(fast.data(), fast.data() + coded.size);
  const bool delta = coded.form == Form::delta;
  for (coding::KernelSet* kernels : {&coding::fastest_kernels(), &coding::kernels_baseline}) {
    for (const bool in_place : {false, delta}) {
      Chunk out = in_place ? base : Chunk(original.size(), std::byte{0xA5});
      const auto given = delta ? std::span(in_place ? out : base) : std::span<const std::byte>();
      require(coding::decode_with(*kernels, bytes, given, out) && equal(out, original, out.size()),
              "lost " + what);
    }
  }
  return {coded.form, static_cast<Coding>(bytes[0]), coded.size};
}

double percent(DType dtype, const Chunk& original, const Chunk& base = {}) {
  return 100.0 * static_cast<double>(round_trip(dtype, original, base).size) /
         static_cast<double>(original.size());
}

/// Both signs of: zero, subnormals, the ends of the normal range, one, infinity and NaNs. They include each
/// integer's extremes.
std::vector<std::uint64_t> special_values(coding::Element element) {
  const std::uint64_t sign = std::uint64_t{1} << (element.bits() - 1);
  const std::uint64_t normal = sign >> (element.is_float() ? element.exponent_bits : 3);
  const std::uint64_t infinity = sign - normal;
  std::vector<std::uint64_t> values;
  for (const std::uint64_t value :
       {std::uint64_t{0}, std::uint64_t{1}, normal - 1, normal, sign / 2 - normal, sign / 2, infinity - 1,
        infinity, infinity + 1, infinity + normal / 2, sign - 1}) {
    values.insert(values.end(), {value, value | sign});
  }
  return values;
}

TEST(Coding, KeepsEveryPairOfSpecialValuesInEveryCoding) {
  for (const DType dtype : kinds_of_element) {
    const auto element = coding::Element::of(dtype);
    const std::vector<std::uint64_t> values = special_values(element);
    const auto with_specials = [&](const Weights& weights, bool as_base) {
      Chunk bytes = weights.as(dtype, 8191 * element.width);
      for (std::size_t pair = 0; pair < values.size() * values.size(); ++pair) {
        const std::uint64_t value = values[as_base ? pair / values.size() : pair % values.size()];
        std::memcpy(bytes.data() + pair * 13 * element.width, &value, element.width);
      }
      return bytes;
    };
    const Chunk base = with_specials({}, true);
    EXPECT_EQ(round_trip(dtype, base).coding, element.width == 1 ? Coding::plain : Coding::planes);
    EXPECT_EQ(round_trip(dtype, with_specials({.pruned = 100}, false)).coding, Coding::sparse_on_zeros);
    EXPECT_EQ(round_trip(dtype, with_specials({}, false), base).coding, Coding::sparse);
    EXPECT_EQ(round_trip(dtype, with_specials({.moved = 1e-3}, false), base).coding, Coding::grouped);
  }
}

TEST(Coding, KeepsEveryShortLength) {
  for (const DType dtype : kinds_of_element) {
    const std::size_t longest = effort(70, 300) * info(dtype).size();
    const Chunk base = Weights{}.as(dtype, longest);
    const Chunk pruned = Weights{.pruned = 90}.as(dtype, longest);
    const Chunk tuned = Weights{.moved = 2e-4}.as(dtype, longest);
    std::set<Form> forms;
    for (std::size_t size = 1; size <= longest; ++size) {
      const auto cut = [&](const Chunk& whole) { return Chunk(whole.data(), whole.data() + size); };
      Chunk last_changed = cut(base);
      last_changed.back() ^= std::byte{1};
      forms.insert({round_trip(dtype, cut(base)).form, round_trip(dtype, cut(pruned)).form,
                    round_trip(dtype, cut(tuned), cut(base)).form,
                    round_trip(dtype, last_changed, cut(base)).form});
    }
    EXPECT_EQ(forms.size(), 3U);
  }
}

TEST(Coding, KeepsLengthsAroundTilesAndBlocks) {
  for (const std::size_t count : {coding::tile_size, 2 * coding::tile_size, std::size_t{1} << 17}) {
    const Chunk base = Weights{}.as(DType::bfloat16, 2 * count + 3);
    const Chunk tuned = Weights{.moved = 1e-4}.as(DType::bfloat16, 2 * count + 3);
    for (const std::size_t size : {2 * count - 1, 2 * count, 2 * count + 3}) {
      const auto cut = [&](const Chunk& whole) { return Chunk(whole.data(), whole.data() + size); };
      EXPECT_EQ(round_trip(DType::bfloat16, cut(base)).coding, Coding::planes);
      EXPECT_EQ(round_trip(DType::bfloat16, cut(tuned), cut(base)).coding, Coding::grouped);
    }
  }
}

TEST(Coding, KeepsAnyNumberOfGroups) {
  constexpr std::size_t count = 20'000;
  std::set<std::byte> group_counts;
  for (const std::size_t exponents : {1U, 2U, 7U, 8U, 9U, 12U, 256U}) {
    Dice dice(exponents);
    std::vector<std::uint16_t> values(2 * count);
    for (std::size_t i = 0; i < count; ++i) {
      values[i] = static_cast<std::uint16_t>((255 - dice.below(exponents)) << 7 | (dice.bits() & 0x807F));
      values[count + i] = static_cast<std::uint16_t>(values[i] + dice.below(4));
    }
    const auto* bytes = reinterpret_cast<const std::byte*>(values.data());
    const Chunk base(bytes, bytes + 2 * count);
    const Chunk tuned(bytes + 2 * count, bytes + 4 * count);
    EXPECT_EQ(round_trip(DType::bfloat16, tuned, base).coding, Coding::grouped);
    Chunk coded(tuned.size());
    coding::encode(DType::bfloat16, tuned, base, coded);
    group_counts.insert(coded[4]);
  }
  EXPECT_TRUE(group_counts.contains(std::byte{coding::few_groups}));
  EXPECT_TRUE(group_counts.contains(std::byte{coding::most_groups}));
}

TEST(Coding, KeepsEveryGap) {
  const Chunk base = Dice(1).noise(800);
  for (std::size_t gap = 0; gap + 1 < base.size(); ++gap) {
    Chunk changed = base;
    changed[gap] ^= std::byte{0x80};
    changed.back() ^= std::byte{1};
    EXPECT_LT(round_trip(DType::uint8, changed, base).size, 16U);
  }
}

Chunk any_chunk(Dice& dice, DType dtype, std::size_t size) {
  Chunk bytes = Weights{.seed = dice.below(8) / 7,
                        .moved = 0.1 / static_cast<double>(1U << dice.below(20)),
                        .trained = dice.below(2) == 0 ? 100 : static_cast<unsigned>(dice.below(20)),
                        .pruned = dice.below(4) != 0 ? 0 : static_cast<unsigned>(dice.below(101))}
                    .as(dtype, size);
  const std::size_t start = dice.below(size);
  const std::size_t period = 1 + dice.below(64);
  switch (dice.below(8)) {
    case 0: return dice.noise(size);
    case 1: std::memset(bytes.data() + start, static_cast<int>(dice.below(2)), size - start); break;
    case 2:
      for (std::size_t i = period; i < size; ++i) bytes[i] = bytes[i - period];
      break;
    default: break;
  }
  return bytes;
}

TEST(Coding, KeepsAnyChunkOfAnyDTypeAndNoBaseMakesItLarger) {
  std::set<Coding> used;
  for (unsigned seed = 0; seed < effort(520, 8000); ++seed) {
    Dice dice(seed);
    const DType dtype = dtypes()[seed % dtypes().size()].dtype;
    const std::size_t size = 1 + dice.below(std::size_t{1} << (8 + dice.below(effort(8, 12))));
    const Chunk original = any_chunk(dice, dtype, size);
    const Trip alone = round_trip(dtype, original);
    const Trip on_base = round_trip(dtype, original, any_chunk(dice, dtype, size));
    ASSERT_NE(alone.form, Form::delta) << seed;
    // A delta that saves nothing would only lengthen a chain.
    ASSERT_LE(on_base.size + (on_base.form == Form::delta ? 1 : 0), alone.size) << seed;
    used.insert({alone.coding, on_base.coding});
  }
  EXPECT_EQ(used.size(), 6U);
}

TEST(Coding, PrefersAChunkAloneToASmallDeltaThatIsStillLarger) {
  const Chunk ones(1 << 20, std::byte{1});
  Chunk base = ones;
  base[1000] = std::byte{2};
  for (const DType dtype : {DType::uint8, DType::float16}) {
    const Trip trip =
        round_trip(dtype, Chunk(ones.begin(), ones.begin() + 4096), Chunk(base.begin(), base.begin() + 4096));
    EXPECT_EQ(trip.form, Form::alone);
  }
  EXPECT_EQ(round_trip(DType::uint8, ones, base).size, 3U);
}

TEST(Coding, ShrinksWeightsToNearTheirEntropy) {
  struct Case {
    DType dtype;
    double alone, tuned, stepped;
  };
  for (const Case& most : {Case{DType::float32, 84, 60.5, 33}, Case{DType::bfloat16, 67, 21, 0.9},
                           Case{DType::float16, 85.5, 39, 3.5}}) {
    constexpr std::size_t size = 1 << 19;
    const Chunk base = Weights{}.as(most.dtype, size);
    EXPECT_LT(percent(most.dtype, base), most.alone);
    EXPECT_LT(percent(most.dtype, Weights{.moved = 1e-4}.as(most.dtype, size), base), most.tuned);
    EXPECT_LT(percent(most.dtype, Weights{.moved = 2e-7}.as(most.dtype, size), base), most.stepped);
  }
}

TEST(Coding, ShrinksWhatIsNotDenseFloats) {
  constexpr std::size_t size = 1 << 16;
  EXPECT_LT(percent(DType::float32, Weights{.pruned = 50}.as(DType::float32, size)), 46);
  EXPECT_LT(percent(DType::int8, Weights{}.as(DType::int8, size)), 82);
  EXPECT_LT(percent(DType::int64, Weights{}.as(DType::int64, size)), 11);

  std::string text;
  for (int i = 0; text.size() < size; ++i)
    text += "    \"token_" + std::to_string(i) + "\": {\"special\": false},\n";
  const auto bytes = std::as_bytes(std::span(text));
  EXPECT_LT(percent(DType::uint8, {bytes.begin(), bytes.end()}), 10);

  const Chunk base = Weights{}.as(DType::float32, size);
  Chunk half_frozen = Weights{.moved = 1e-4}.as(DType::float32, size);
  std::memcpy(half_frozen.data(), base.data(), size / 2);
  EXPECT_LT(percent(DType::float32, half_frozen, base), 36);
}

TEST(Coding, LeavesNoiseRawWithoutTryingIt) {
  const Chunk original = Dice(1).noise(1 << 16);
  const Chunk stranger = Dice(2).noise(original.size());
  const Chunk blank(original.size(), std::byte{0xA5});
  for (const DTypeInfo& type : dtypes()) {
    Chunk out = blank;
    EXPECT_EQ(coding::encode(type.dtype, original, {}, out).form, Form::raw);
    EXPECT_EQ(coding::encode(type.dtype, original, stranger, out).form, Form::raw);
    EXPECT_EQ(std::memcmp(out.data(), blank.data(), out.size()), 0) << type.name;
  }
}

TEST(Coding, ServesMoreThreadsThanItKeepsScratchFor) {
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 24; ++seed) {
    threads.emplace_back([seed] {
      const Chunk base = Weights{.seed = seed}.as(DType::float32, 20'000);
      const Chunk tuned = Weights{.seed = seed, .moved = 1e-4}.as(DType::float32, 20'000);
      for (int turn = 0; turn < 3; ++turn)
        EXPECT_EQ(round_trip(DType::float32, tuned, base).form, Form::delta);
    });
  }
}

}  // namespace
}  // namespace mstore::test
