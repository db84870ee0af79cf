#include "base/globs.hpp"

#include <gtest/gtest.h>

#include <random>

#include "base/text.hpp"

namespace mstore {
namespace {

std::string random_text(std::mt19937& random, const std::vector<std::string>& parts, std::size_t most) {
  std::string text;
  for (std::size_t count = random() % (most + 1); count > 0; --count) text += parts[random() % parts.size()];
  return text;
}

TEST(Globs, ASetMatchesWhatItsGlobsDo) {
  const std::vector<std::string> letters = {"a", "a", "b", "b", "]", "[", "!", "\\", "*", "-"};
  const std::vector<std::string> syntax = {"a", "b", "a",  "b", "*", "*",    "?",    "[",
                                           "]", "!", "\\", "^", "-", "[ab]", "[]a]", "[:alpha:]"};
  std::mt19937 random(1);
  std::size_t matched = 0;
  for (int round = 0; round < 3000; ++round) {
    std::vector<std::string> globs = {random_text(random, syntax, 6), random_text(random, syntax, 6)};
    // These match nothing, and make the set large enough to be indexed.
    for (int i = 0; i < 9; ++i) globs.push_back(cat("z", i, "*"));
    const GlobSet set(globs);
    for (int i = 0; i < 30; ++i) {
      const std::string name = i == 0 ? globs[0] : random_text(random, letters, 4);
      ASSERT_EQ(set.matches(name), matches_any(globs, name)) << name << " in " << join(globs, " ");
      if (i > 0 && set.matches(name)) ++matched;
    }
  }
  EXPECT_GT(matched, 3000);
}

TEST(Globs, ANameIsTriedAgainstFewOfMany) {
  using Ends = std::pair<const char*, const char*>;
  for (const auto& [before, after] : {Ends{"model.layers.", ".mlp.w1"},
                                      {"model.layers.", ".*"},
                                      {"*.", ".mlp.w?"},
                                      {"model.*.", ".*.w1"},
                                      {"[lm]odel.layers.", ".mlp.w[12]"}}) {
    std::vector<std::string> globs;
    for (int i = 0; i < 2000; i += 2) globs.push_back(cat(before, i, after));
    const GlobSet set(globs);
    for (int i = 0; i < 2000; i += 7) {
      const std::string name = cat("model.layers.", i, ".mlp.w1");
      ASSERT_EQ(set.matches(name), i % 2 == 0) << name << " in " << globs[0];
      ASSERT_LE(set.candidates(name).size(), 1) << name << " in " << globs[0];
    }
  }
}

TEST(Globs, ContainedTextIsTakenLiterally) {
  const GlobSet set({glob_containing("[0]*?\\")});
  EXPECT_TRUE(set.matches("w[0]*?\\.bias"));
  EXPECT_FALSE(set.matches("w0ab\\.bias"));
}

}  // namespace
}  // namespace mstore
