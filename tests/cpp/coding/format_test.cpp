#include <gtest/gtest.h>

#include <optional>
#include <sstream>
#include <string>

#include "../support/support.hpp"
#include "chunks.hpp"
#include "coding/coding.hpp"

namespace mstore::test {
namespace {

/// Words of hex, in which `ab*3` stands for `ababab`.
Chunk unhex(const std::string& text) {
  Chunk bytes;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const std::size_t star = std::min(word.find('*'), word.size());
    Chunk once;
    for (std::size_t i = 0; i < star; i += 2)
      once.push_back(static_cast<std::byte>(std::stoi(word.substr(i, 2), nullptr, 16)));
    for (int times = star < word.size() ? std::stoi(word.substr(star + 1)) : 1; times > 0; --times) {
      for (const std::byte byte : once) bytes.push_back(byte);
    }
  }
  return bytes;
}

std::optional<Chunk> decoded(const Chunk& coded, const Chunk& base, std::size_t length) {
  Chunk out(length, std::byte{0xA5});
  return coding::decode(coded, base, out) ? std::optional(out) : std::nullopt;
}

struct Pinned {
  const char* coded;
  const char* base;
  const char* original;
};

// Remotes hold bytes like these, so no row is ever changed. The first seven are the examples of
// schema/codings.md.
constexpr Pinned pinned_chunks[] = {
    {"01 01 61", "", "61*5"},
    {"01 02 28b52ffd 0000 4d0000 18616263 0100f67443", "", "616263*20"},
    {"02 82 ee 00 0001020304ff 01 7f", "", "803f 80bf 813f 81bf 823f ffbf ee"},
    {"02 02 0102 0100 0003 0001", "", "0100*131072 7eff"},
    {"03 01 03 00 02ff01 00 0e01", "", "0000 07 00*256 ff 00"},
    {"04 52 02 00 0103 00 0201 0100", "00bc*6 0000 003c", "00bc ffbb 00bc*3 01bc 0000 003c"},
    {"05 82 7e 02 09 0102 0100 03 00 010400 0100", "003f*8 803f 0040 803e 80bf",
     "013f*8 7f3f 0240 813e 80bf"},
    {"02 b8 0103 0102 0104 0106 0108 010a 010c 010e", "", "0101020304050687*3"},
    {"04 84 aabbcc 00", "01020304*2 000000", "01020304*2 aabbcc"},
    {"05 04 00 01 08 01ff 01ff 01ff 01ff", "01000000*4 ffffffff*4", "01000080*4 ffffff7f*4"},
    {"05 41 06 03 05 0101 00 07 0102", "00*2 80*3 c0*7", "80*2 81*3 bf*7"},
};

TEST(CodedBytes, DecodeAsTheyAlwaysHave) {
  for (const Pinned& pinned : pinned_chunks) {
    const Chunk original = unhex(pinned.original);
    EXPECT_TRUE(decoded(unhex(pinned.coded), unhex(pinned.base), original.size()) == original)
        << pinned.coded;
  }
}

TEST(CodedBytes, AreRefusedIfCutShortOrLengthenedOrGivenTheWrongKindOfBase) {
  for (const Pinned& pinned : pinned_chunks) {
    const Chunk coded = unhex(pinned.coded);
    const Chunk base = unhex(pinned.base);
    const std::size_t length = unhex(pinned.original).size();
    for (std::size_t size = 0; size < coded.size(); ++size) {
      EXPECT_FALSE(decoded({coded.data(), coded.data() + size}, base, length)) << pinned.coded << size;
    }
    EXPECT_FALSE(decoded(unhex(pinned.coded + std::string(" 00")), base, length)) << pinned.coded;
    EXPECT_FALSE(decoded(coded, Chunk(base.empty() ? length : 0), length)) << pinned.coded;
    EXPECT_FALSE(decoded(coded, Chunk(length - 1), length)) << pinned.coded;
  }
}

TEST(CodedBytes, AreRefusedIfTheyBreakARule) {
  struct Broken {
    const char* rule;
    const char* coded;
    const char* mended;
  };
  const Broken cases[] = {
      {"coding 0", "00 01 0100", "02 01 0100"},
      {"coding 6", "06 01 0100", "02 01 0100"},
      {"no saving", "01 00 61*60", "01 01 61"},
      {"width 0", "02 00", "02 01 0100"},
      {"width 3", "02 03 0100*3", "02 04 0100*4"},
      {"an exponent with no room", "02 81 0100", "02 71 0100"},
      {"an exponent of 12 bits", "02 c2 0100*2", "02 b2 0100*2"},
      {"stream 3", "01 03 61", "01 01 61"},
      {"a short frame", "01 02 28b52ffd 0000 db0100 61", "01 02 28b52ffd 0000 e30100 61"},
      {"a long frame", "01 02 28b52ffd 0000 eb0100 61", "01 02 28b52ffd 0000 e30100 61"},
      {"a skippable frame", "01 02 502a4d18 00000000 28b52ffd 0000 e30100 61",
       "01 02 28b52ffd 0000 e30100 61"},
      {"a dictionary", "01 02 28b52ffd 010007 e30100 61", "01 02 28b52ffd 010000 e30100 61"},
      {"a number of six bytes", "03 01 808080808000", "03 01 8080808000"},
      {"a huge number of gaps", "03 01 ffffffff7f 0100 0102", "03 01 3c 0100 0102"},
      {"a change past the end", "04 01 01 013c 0102", "04 01 01 013b 0102"},
      {"a long gap past the end", "04 01 01 01ff", "04 01 00"},
      {"no groups", "05 82 00 00", "05 82 00 01 1e 0100*2"},
      {"65 groups", "05 82 00 41 1e 0100*2 00*64", "05 82 00 01 1e 0100*2"},
      {"groups past the last exponent", "05 52 1f 02 1e 0100*2 00", "05 52 1e 02 1e 0100*2 00"},
      {"groups of integers", "05 02 00 02 1e 0100*2 00", "05 02 00 01 1e 0100*2"},
      {"too few residuals", "05 82 00 01 1d 0100*2", "05 82 00 01 1e 0100*2"},
      {"too many residuals", "05 82 00 01 1f 0100*2", "05 82 00 01 1e 0100*2"},
      {"groups of another base", "05 82 00 02 00 1e 0100*2", "05 82 00 02 1e 0100*2 00"},
  };
  for (const Broken& broken : cases) {
    const Chunk base(unhex(broken.mended)[0] >= std::byte{4} ? 60 : 0);
    EXPECT_FALSE(decoded(unhex(broken.coded), base, 60)) << broken.rule;
    EXPECT_TRUE(decoded(unhex(broken.mended), base, 60)) << broken.rule;
  }
  EXPECT_FALSE(decoded(unhex("05 82 00 41 e807 0100*2 00*64"), Chunk(2000), 2000));
  EXPECT_TRUE(decoded(unhex("05 82 00 40 e807 0100*2 00*63"), Chunk(2000), 2000));
}

TEST(CodedBytes, NeverWriteOutsideTheChunkHoweverTheyAreDamaged) {
  // The kernels are not sanitised, so guards stand in.
  constexpr std::size_t size = 6001;
  constexpr std::size_t guard = 1024;
  const Chunk blank(size + 2 * guard, std::byte{0xA5});
  const Chunk base = Weights{}.as(DType::bfloat16, size);
  Dice dice(1);
  for (const Weights& weights : {Weights{.seed = 1}, Weights{.seed = 1, .pruned = 95}, Weights{.moved = 1e-6},
                                 Weights{.moved = 1e-4}}) {
    Chunk coded(size);
    const auto [form, coded_size] =
        coding::encode(DType::bfloat16, weights.as(DType::bfloat16, size), base, coded);
    const std::span given(base.data(), form == coding::Form::delta ? size : 0);
    unsigned refused = 0;
    for (unsigned turn = 0; turn < effort(1000, 100'000); ++turn) {
      Chunk damaged(coded.data(), coded.data() + coded_size);
      damaged[dice.below(turn % 2 == 0 ? 24 : coded_size)] = static_cast<std::byte>(dice.bits());
      Chunk out = blank;
      refused += coding::decode(damaged, given, {out.data() + guard, size}) ? 0 : 1;
      ASSERT_EQ(std::memcmp(out.data(), blank.data(), guard), 0);
      ASSERT_EQ(std::memcmp(out.data() + guard + size, blank.data(), guard), 0);
    }
    EXPECT_GT(refused, 10U);
  }
}

}  // namespace
}  // namespace mstore::test
