#include "mstore/watch.hpp"

#include "cache/served.hpp"
#include "mstore/cache.hpp"

namespace mstore::test {
namespace {

std::uint64_t number_from(Watch& watch) {
  return watch.poll().value_or(Version()).number;
}

std::string notices_of(const std::function<void()>& work) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(work());
  return testing::internal::GetCapturedStderr();
}

class Watching : public Served {
 protected:
  std::vector<Watch> every_kind() const {
    std::vector<Watch> watches;
    watches.push_back(served.watch("m:live"));
    watches.push_back(Store(directory / "follower").follow(served, "m:live"));
    watches.push_back(Cache(served, host).watch("m:live"));
    return watches;
  }
};

TEST_F(Watching, EachChangeComesOnceAndAQuietLookIsOneRequest) {
  std::vector<Watch> watches = every_kind();
  const auto expect = [&](std::uint64_t number) {
    for (Watch& watch : watches) {
      EXPECT_EQ(number_from(watch), number);
      EXPECT_EQ(requests_of([&] { EXPECT_EQ(number_from(watch), 0U); }), 1U);
    }
  };
  const std::string notices = notices_of([&] { expect(0); });
  EXPECT_TRUE(mentions(notices, "waiting for 'm:live': there is no remote"));
  EXPECT_EQ(std::ranges::count(notices, '\n'), 3);
  for (const std::uint64_t seed : {1, 2}) {
    expect(publish("m", {seed}).number);
    EXPECT_EQ(Store(directory / "follower").resolve("m:live").number, seed);
    require_intact(Store(host).load(cat("m:v", seed)));
  }
  publish("other", {3});
  expect(0);
  origin.tag("m:v1", "live");
  expect(1);
  EXPECT_EQ(Store(directory / "follower").resolve("m:live").number, 1U);
  EXPECT_EQ(warnings, Names());
}

TEST_F(Watching, AStoreIsWaitedForUntilAMonitorObjects) {
  Watch watch = store.watch("m", {std::chrono::milliseconds(1)});
  int ticks = 0;
  const Monitor ticking([&](const Progress&) {
    if (++ticks % 5 == 0) throw std::range_error("enough");
  });
  notices_of([&] { EXPECT_THROW(watch.next(), std::range_error); });
  {
    const Monitor quiet([](const Progress&) {});
    store.save("m", model_of({1}));
  }
  EXPECT_EQ(watch.next().number, 1U);
  EXPECT_THROW(watch.next(), std::range_error);
}

TEST_F(Watching, AnOutageIsToldAtItsStartAndItsEnd) {
  publish("m", {1});
  std::vector<Watch> watches = every_kind();
  for (Watch& watch : watches) watch.next();
  publish("m", {2});
  line->down = "";
  for (Watch& watch : watches) EXPECT_EQ(number_from(watch) + number_from(watch), 0U);
  ASSERT_EQ(warnings.size(), 3U);
  EXPECT_TRUE(mentions(warnings[0], "the line is down"));
  // It goes on while only the weights fail.
  line->down = "packs/";
  EXPECT_EQ(notices_of([&] { EXPECT_EQ(number_from(watches[1]) + number_from(watches[2]), 0U); }), "");
  line->down.reset();
  for (Watch& watch : watches)
    EXPECT_TRUE(mentions(notices_of([&] { EXPECT_EQ(number_from(watch), 2U); }), "again"));
  EXPECT_EQ(warnings.size(), 3U);

  line->down = "";
  EXPECT_EQ(Cache(served, host).watch("m:live").next().number, 2U);
  EXPECT_TRUE(mentions(warnings.back(), "the last known version, 'm:v2'"));

  line->down.reset();
  fs::rename(directory / "remote", directory / "unmounted");
  warnings.clear();
  for (Watch& watch : watches) EXPECT_EQ(number_from(watch), 0U);
  EXPECT_EQ(Cache(served, host).watch("m:live").next().number, 2U);
  EXPECT_EQ(warnings.size(), 4U);
}

TEST_F(Watching, AVersionThatIsRemovedBeforeItsFetchIsPassedOver) {
  std::vector<Watch> watches = every_kind();
  for (const std::uint64_t kind : {1, 2}) {
    const Version doomed = publish("m", {kind});
    std::atomic<bool> removed = false;
    line->before_read = [&](const std::string& key) {
      if (!key.starts_with("packs/") || removed.exchange(true)) return;
      origin.remove(doomed);
      origin.gc({.grace = std::chrono::seconds(0)});
      fs::remove(directory / "remote" / key);
    };
    EXPECT_EQ(number_from(watches[kind]), 0U);
    EXPECT_TRUE(removed);
    const Version next = publish("m", {kind + 10});
    EXPECT_EQ(number_from(watches[kind]), next.number);
  }
  EXPECT_EQ(warnings, Names());
}

TEST_F(Watching, AVersionThatComesDamagedIsNotFetchedAtEveryLook) {
  publish("m", {1});
  fs::remove_all(directory / "remote" / "packs");
  Watch watch = Store(host).follow(served, "m:live", {}, {std::chrono::hours(1)});
  EXPECT_EQ(number_from(watch), 0U);
  EXPECT_EQ(warnings.size(), 1U);
  EXPECT_EQ(requests_of([&] { watch.poll(); }), 1U);
  publish("m", {2});
  notices_of([&] { EXPECT_EQ(number_from(watch), 2U); });
}

TEST_F(Watching, WhatWaitingCannotMendIsThrown) {
  publish("m", {1, 2});
  EXPECT_THROW(served.watch("m:"), ArgumentError);
  EXPECT_THROW(store.watch("m", {std::chrono::milliseconds(-1)}), ArgumentError);
  EXPECT_THROW(Cache(served, directory / "small", {.max_bytes = 1}).watch("m").next(), UnsupportedError);
  Store(host).save("m", model_of({3}));
  EXPECT_THROW(Store(host).follow(served, "m").next(), ConflictError);

  std::uint64_t moved = 0;
  const auto count = [&](const TransferReport& report) { moved += report.moved_bytes; };
  EXPECT_EQ(Store(host).follow(served, "m", {.all = true, .name = "n"}, {}, count).next().ref(), "n:v1");
  EXPECT_GE(moved, 2000U);
}

}  // namespace
}  // namespace mstore::test
