// Chunks that are coded against other chunks: finding the base, the bounds on chains, and upkeep.

#include "remote_support.hpp"

namespace mstore::test {
namespace {

using Deltas = WithRemote;

constexpr std::int64_t elements = 200'000;
constexpr std::uint64_t model_bytes = 2 * elements;

Dict with_weights(const TensorView& tensor) {
  return {{"w", tensor}};
}

TEST_F(Deltas, AFollowerMovesOneStepAndANewHostLittleMoreThanTheModel) {
  const Store follower = new_store();
  TensorView tensor = weights(1, elements);
  const std::uint64_t steps = effort(67, 140);
  for (std::uint64_t step = 1; step <= steps; ++step) {
    const std::string base = publish("m", with_weights(tensor = stepped(tensor, step))).bases.at(0);
    const std::uint64_t moved = follower.pull(bucket, {"m"}).moved_bytes;
    if (step > 1) {
      ASSERT_EQ(base, cat("m:v", step - 1));
      ASSERT_LT(moved, model_bytes / 100) << step;
    }
    for (const Store* each : {&store, &follower}) {
      each->prune("m", 1);
      if (step % 16 == 0) each->gc();
    }
    if (step % 64 > 1 && step % 64 < 63) continue;
    meddler->bytes_read = 0;
    const Store host = new_store();
    host.pull(meddled, {"m"});
    ASSERT_LT(meddler->bytes_read, model_bytes * 3 / 2) << step;
    ASSERT_TRUE(same(host.load("m"), with_weights(tensor)));
  }
  EXPECT_TRUE(same(follower.load("m"), with_weights(tensor)));

  // From before the chain's new start, which is then all that is left of its old one.
  const Store late = new_store();
  late.pull(bucket, {"m:v61"});
  EXPECT_LT(late.pull(bucket, {"m:v66"}).moved_bytes, 5 * model_bytes / 100);
  const Store behind = new_store();
  behind.pull(bucket, {"m:v64"});
  for (const Version& version : bucket.log("m")) {
    if (version.number != 65) bucket.remove(version);
  }
  collect();
  EXPECT_LT(bytes_under(folder), model_bytes);
  EXPECT_LT(behind.pull(bucket, {"m"}).moved_bytes, model_bytes / 100);
  EXPECT_TRUE(same(pulled("m"), behind.load("m")));
  EXPECT_TRUE(bucket.verify().ok());
}

TEST_F(Deltas, TheBoundsHoldOnTheWireForSmallTensorsToo) {
  constexpr std::uint64_t count = 12;
  constexpr std::uint64_t bytes = count * 8192;
  std::vector<TensorView> tensors;
  for (std::uint64_t i = 0; i < count; ++i) tensors.push_back(weights(i, 4096));
  const Store follower = new_store();
  for (std::uint64_t step = 1; step <= effort(36, 140); ++step) {
    Dict tree;
    for (TensorView& tensor : tensors)
      tree.set(cat("w", tree.members.size()), tensor = stepped(tensor, step));
    publish("m", tree);
    meddler->bytes_read = 0;
    follower.pull(meddled, {"m"});
    // The root and the history grow by a record with each step.
    ASSERT_LT(meddler->bytes_read.exchange(0) - 150 * step, step == 1 ? bytes : bytes / 12) << step;
    if (step % 3 != 0) continue;
    ASSERT_TRUE(same(meddled.load("m"), tree));
    ASSERT_LT(meddler->bytes_read - 150 * step, bytes * 3 / 2) << step;
  }
  meddler->bytes_read = 0;
  EXPECT_TRUE(meddled.verify().ok());
  EXPECT_LT(meddler->bytes_read, 2 * bytes_under(folder));
}

TEST_F(Deltas, LargeStepsStartTheChainAgainSoonerAndStillSpareAFollower) {
  const Store follower = new_store();
  TensorView tensor = weights(1, elements);
  for (std::uint64_t step = 1; step <= 6; ++step) {
    publish("m", with_weights(tensor = stepped(tensor, step, 1, 32)));
    const std::uint64_t moved = follower.pull(bucket, {"m"}).moved_bytes;
    if (step > 1) {
      EXPECT_LT(moved, model_bytes / 2);
    }
    meddler->bytes_read = 0;
    EXPECT_TRUE(same(meddled.load("m"), with_weights(tensor)));
    EXPECT_LT(meddler->bytes_read, model_bytes * 3 / 2);
  }
}

TEST_F(Deltas, GoingBackToAnEarlierModelIsAStepToo) {
  const TensorView first = weights(1, elements);
  publish("m", with_weights(first));
  publish("m", with_weights(stepped(first, 1)));
  const Store follower = new_store();
  follower.pull(bucket, {"m"});
  publish("m", with_weights(first));
  EXPECT_LT(follower.pull(bucket, {"m"}).moved_bytes, model_bytes / 100);
  // The two are now deltas on each other.
  collect();
  EXPECT_TRUE(same(pulled("m:v2"), store.load("m:v2")));
  EXPECT_TRUE(same(pulled("m:v3"), with_weights(first)));
}

TEST_F(Deltas, TheBaseIsFoundByValuesAmongStrangers) {
  const auto layer = [](std::uint64_t model, std::uint64_t i) {
    return weights(100 * model + i, elements / 4);
  };
  for (std::uint64_t model = 0; model < effort(18, 1000); ++model)
    publish(cat("model", model),
            Dict{{"a", layer(model, 0)}, {"b", layer(model, 1)}, {"c", layer(model, 2)}});
  const Dict tuned{{"head", weights(7777, 1000)},
                   {"net.c", stepped(layer(5, 2), 1)},
                   {"a", stepped(layer(5, 1), 2)},
                   {"b", stepped(layer(5, 0), 3)}};
  const TransferReport report = publish("tuned", tuned);
  EXPECT_EQ(report.bases, Names{"model5:v1"});
  EXPECT_LT(report.moved_bytes, report.raw_bytes / 50);
  EXPECT_TRUE(same(pulled("tuned"), tuned));
  EXPECT_EQ(publish("stranger", with_weights(weights(9999, elements))).bases, Names{""});
}

TEST_F(Deltas, ABaseIsFetchedOnlyIfItIsNamed) {
  const TensorView first = weights(1, elements);
  publish("base", with_weights(first));
  const auto push_from_elsewhere = [&](std::uint64_t seed, const PushOptions& options) {
    const Store other = new_store();
    const TransferReport report =
        other.push(bucket, {other.save("base", with_weights(stepped(first, seed)))}, options);
    EXPECT_TRUE(same(pulled("base"), other.load("base")));
    EXPECT_FALSE(fs::exists(other.path() / "remotes/base"));
    return report.moved_bytes;
  };
  EXPECT_GT(push_from_elsewhere(1, {}), model_bytes / 2);
  EXPECT_LT(push_from_elsewhere(2, {.base = "base:v1"}), model_bytes / 100);
  EXPECT_EQ(push_from_elsewhere(3, {.compress = false}), model_bytes);
  EXPECT_GT(publish("base", with_weights(stepped(first, 4)), {.find_base = false}).moved_bytes,
            model_bytes / 2);
  store.save("unpushed", with_weights(stepped(first, 5)));
  EXPECT_TRUE(mentions(message_of<NotFoundError>([&] { publish("m", model_of({1}), {.base = "unpushed"}); }),
                       "pushed first"));
}

TEST_F(Deltas, ABaseThatTheRemoteHasLostIsNotUsed) {
  const TensorView first = weights(1, elements);
  publish("base", with_weights(first));
  store.save("tuned", with_weights(stepped(first, 1)));
  meddler->before("put_if", "root", [&] {
    bucket.remove("base", true);
    collect();
  });
  EXPECT_GT(store.push(meddled, {"tuned"}).moved_bytes, model_bytes / 2);
  EXPECT_TRUE(same(pulled("tuned"), store.load("tuned")));
}

TEST_F(Deltas, DamagedBasesInTheStoreGiveWayToTheRemotes) {
  TensorView tensor = weights(1, elements / 10);
  const Store host = new_store();
  for (std::uint64_t step = 0; step < 10; ++step) {
    publish("m", with_weights(tensor = stepped(tensor, step)));
    host.pull(bucket, {"m"});
  }
  for (const Version& version : host.log("m")) rot(host, version, "w");
  publish("m", with_weights(stepped(tensor, 10)));
  host.pull(bucket, {"m"});
  EXPECT_TRUE(same(host.load("m"), store.load("m")));
}

TEST_F(Deltas, GcKeepsABaseForAsLongAsAnyChunkNeedsIt) {
  const TensorView first = weights(1, elements);
  publish("base", Dict{{"w", first}, {"other", dense_noise(1, 2 * model_bytes)}});
  publish("tuned", with_weights(stepped(first, 1)), {.base = "base"});
  bucket.remove("base", true);
  const RemoteUsageReport before = bucket.usage();
  EXPECT_EQ(before.raw_bytes, model_bytes);
  EXPECT_LT(before.coded_bytes, model_bytes * 3 / 4);
  EXPECT_EQ(before.dead_bytes, 2 * model_bytes);
  EXPECT_EQ(before.disk_bytes, bytes_under(folder));

  const std::uint64_t estimate = bucket.gc({.dry_run = true, .grace = std::chrono::seconds(0)}).freed_bytes;
  EXPECT_EQ(before.disk_bytes, bytes_under(folder));
  const GcReport report = collect();
  EXPECT_EQ(report.repacked_segments, 1);
  EXPECT_NEAR(static_cast<double>(report.freed_bytes),
              static_cast<double>(before.disk_bytes - bytes_under(folder)), 200);
  EXPECT_NEAR(static_cast<double>(estimate), static_cast<double>(report.freed_bytes), 3000);
  EXPECT_EQ(bucket.usage().dead_bytes, 0);
  EXPECT_TRUE(same(pulled("tuned"), store.load("tuned")));

  bucket.remove("tuned", true);
  collect();
  EXPECT_EQ(objects("packs").size() + objects("manifests").size() + objects("indexes").size(), 0);
}

}  // namespace
}  // namespace mstore::test
