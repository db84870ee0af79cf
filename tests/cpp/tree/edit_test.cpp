#include "tree/edit.hpp"

#include <gtest/gtest.h>

namespace mstore {
namespace {

Value with_added(Value tree, const Dict& additions) {
  edit_tree(tree, additions, {}, "base");
  return tree;
}

TEST(TreeEdit, ANewNameGoesUnderTheFirstKeyThatLeadsToADict) {
  const Dict tree{{"a/b", List{}}, {"a/b/c", Dict{}}, {"a", Dict{}}, {"leaf", 0}};
  const Dict expected{
      {"a/b", List{}}, {"a/b/c", Dict{{"x", 1}}}, {"a", Dict{{"b/y", 2}}}, {"leaf", 0}, {"leaf/z", 3}};
  EXPECT_TRUE(with_added(tree, {{"a/b/c/x", 1}, {"a/b/y", 2}, {"leaf/z", 3}}) == Value(expected));
}

TEST(TreeEdit, ANewNameMayGoUnderOneJustAdded) {
  const Dict expected{{"a/x", 1}, {"a", Dict{{"y", 2}}}};
  EXPECT_TRUE(with_added(Dict{}, {{"a/x", 1}, {"a", Dict{}}, {"a/y", 2}}) == Value(expected));
}

TEST(TreeEdit, ItemsAndIntegerKeysAreFoundByTheirDigits) {
  const List tree{{0, Dict{{std::int64_t{7}, Dict{}}}}};
  const List expected{{0, Dict{{std::int64_t{7}, Dict{{"x", 1}}}}}};
  EXPECT_TRUE(with_added(tree, {{"1/7/x", 1}}) == Value(expected));
  for (const char* name : {"01/x", "0/x", "2/x", "x"})
    EXPECT_THROW(with_added(tree, {{name, 1}}), ArgumentError);
}

TEST(TreeEdit, SettingMembersKeepsTheirOrderAndTheLastValue) {
  Dict dict{{"a", 1}, {std::int64_t{2}, 2}};
  set_members(dict, {{"new", 3}, {"2", 4}, {"a", 5}, {"new", 6}});
  const Dict expected{{"a", 5}, {std::int64_t{2}, 2}, {"new", 6}, {"2", 4}};
  EXPECT_TRUE(Value(dict) == Value(expected));
}

}  // namespace
}  // namespace mstore
