#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "mstore/error.hpp"
#include "mstore/graph.hpp"
#include "mstore/ops.hpp"

namespace mstore {
namespace {

constexpr std::string_view three_clips = R"({
  "nodes": [
    {"op": "null", "name": "x", "inputs": []},
    {"op": "Custom", "name": "a", "param": {"op_type": "clip", "limit": "1"}, "inputs": [[0, 0]]},
    {"op": "Custom", "name": "b", "param": {"op_type": "clip", "limit": "2"}, "inputs": [[1, 0]]},
    {"op": "Custom", "name": "c", "param": {"op_type": "clip", "limit": "3"}, "inputs": [[2, 0]]}],
  "arg_nodes": [0], "heads": [[3, 0]]})";

struct Census {
  std::atomic<int> created = 0;
  std::atomic<int> destroyed = 0;
};

class Clip final : public ops::Operator {
 public:
  Clip(std::string given, Census& census) : limit(std::move(given)), census_(census) { ++census.created; }
  ~Clip() override { ++census_.destroyed; }

  std::vector<std::string> list_arguments() const override { return {"data"}; }
  std::vector<std::string> list_outputs() const override { return {"output", "mask"}; }
  std::vector<std::string> list_auxiliary_states() const override { return {"seen" + limit}; }

  const std::string limit;

 private:
  Census& census_;
};

class Ops : public testing::Test {
 protected:
  void TearDown() override {
    for (const std::string& name : ops::names()) ops::unregister(name);
    EXPECT_EQ(census.created, census.destroyed);
  }

  ops::Factory factory(const std::shared_ptr<int>& token = nullptr) {
    return [this, token](const ops::Attributes& attributes) {
      return std::make_unique<Clip>(attributes.at("limit"), census);
    };
  }

  Census census;
};

TEST_F(Ops, RepeatedUpgradesLeaveTheRegistrationAlone) {
  ops::register_operator("clip", factory());
  for (int round = 0; round < 4; ++round) {
    const Graph graph = Graph::from_json(three_clips);
    std::vector<std::string> seen;
    for (const auto& [id, instance] : graph.instantiate()) {
      const GraphNode& node = graph.nodes()[id];
      EXPECT_EQ(node.outputs, 2U);
      seen.push_back(dynamic_cast<const Clip&>(*instance).limit + graph.nodes()[node.inputs.at(1).node].name);
    }
    EXPECT_THAT(seen, testing::ElementsAre("1a_seen1", "2b_seen2", "3c_seen3"));
    EXPECT_THAT(ops::names(), testing::ElementsAre("clip"));
    EXPECT_EQ(census.created, census.destroyed);
  }
}

TEST_F(Ops, AnInstanceKeepsItsRegistrationAlive) {
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> watch = token;
  ops::register_operator("clip", factory(std::exchange(token, nullptr)));
  auto instances = Graph::from_json(three_clips).instantiate();
  EXPECT_THROW(ops::register_operator("clip", factory()), ConflictError);
  ops::register_operator("clip", factory(), true);
  EXPECT_FALSE(watch.expired());
  instances.clear();
  EXPECT_TRUE(watch.expired());
}

TEST_F(Ops, NoLockIsHeldWhileUserCodeRuns) {
  int calls = 0;
  const auto reenter = [&](const int* /*none*/) { calls += 1 + static_cast<int>(ops::names().size()); };
  ops::register_operator("clip", factory(std::shared_ptr<int>(nullptr, reenter)));
  ops::register_operator("clip", factory(std::shared_ptr<int>(nullptr, reenter)), true);
  ops::unregister("clip");
  EXPECT_EQ(calls, 3);

  ops::register_operator("clip", [&](const ops::Attributes& attributes) {
    ops::unregister("clip");
    return factory()(attributes);
  });
  EXPECT_EQ(Graph::from_json(three_clips).nodes().size(), 5U);
}

TEST_F(Ops, AFailingFactoryChangesNothing) {
  const Graph graph = Graph::from_json(three_clips);
  EXPECT_THAT(
      [&] { graph.instantiate(); },
      testing::ThrowsMessage<NotFoundError>(testing::HasSubstr("('a') needs the custom operator 'clip'")));
  ops::register_operator("clip", [&](const ops::Attributes& attributes) {
    if (attributes.at("limit") == "3") throw std::range_error("too high");
    return factory()(attributes);
  });
  EXPECT_THROW(graph.instantiate(), std::range_error);
  EXPECT_EQ(census.destroyed, 2);
  EXPECT_THAT(ops::names(), testing::ElementsAre("clip"));
}

TEST_F(Ops, LookUpsRaceSafelyWithReplacement) {
  ops::register_operator("clip", factory());
  const Graph graph = Graph::from_json(three_clips);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < 500; ++round) {
        ops::register_operator("clip", factory(), true);
        EXPECT_EQ(graph.instantiate().size(), 3U);
      }
    });
  }
}

}  // namespace
}  // namespace mstore
