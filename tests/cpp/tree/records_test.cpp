#include "tree/records.hpp"

#include <gtest/gtest.h>

#include "tree/names.hpp"

namespace mstore {
namespace {

TEST(Records, AreDictsThatGiveTheirPartsBack) {
  const Value tensor = TensorView::of<float>({1, 2}, {2});
  const Value config = record_value({.type = "m.Config", .args = {1}, .state = Dict{{"w", tensor}}});
  EXPECT_EQ(config["w"], tensor);
  const Record parts = as_record(config).value_or(Record());
  EXPECT_EQ(parts.type, "m.Config");
  EXPECT_EQ(parts.args, std::vector<Value>{1});
  EXPECT_EQ(parts.state, Value(Dict{{"w", tensor}}));
  EXPECT_FALSE(as_record(parts.state));
  EXPECT_THROW(record_value({.type = "m.Both", .items = {1}, .pairs = {{1, 2}}}), ArgumentError);
}

TEST(Records, GiveEveryKeyALabelOfItsOwn) {
  const Value mode = record_value({.type = "m.Mode", .args = {"fast"}});
  const std::vector<std::pair<Value, Value>> pairs = {{0.5, 0}, {"0.5", 1}, {"@keys", 2}, {mode, 3}};
  const Dict dict = dict_of(pairs, false);
  std::vector<std::string> labels;
  for (const Member& member : dict.members) labels.push_back(key_text(member.key));
  EXPECT_EQ(labels, (std::vector<std::string>{"0.5#0", "0.5", "@keys#2", "m.Mode(fast)"}));
  EXPECT_EQ(as_record(dict).value_or(Record()).pairs, pairs);
}

}  // namespace
}  // namespace mstore
