// Copying between stores: numbers and order, what is read, and what is reported.

#include <algorithm>
#include <climits>
#include <map>
#include <random>

#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

class Copying : public Scratch {
 protected:
  static Version save_step(const Store& holder, std::int64_t step) {
    return holder.save("run", Dict(), {{{"step", step}}});
  }

  /// Oldest first, as NUMBER=STEP.
  static std::string steps_in(const Store& holder) {
    Names steps;
    for (const Version& version : holder.log("run"))
      steps.push_back(cat(version.number, "=", holder.metadata(version).find("step")->as<std::int64_t>()));
    std::ranges::reverse(steps);
    return join(steps, " ");
  }

  TransferReport copy_all(const std::string& name = "run") const {
    const std::vector<Version> log = store.log(name);
    return store.copy_with_report({log.begin(), log.end()}, other);
  }

  const Store other{directory / "other"};
};

TEST_F(Copying, KeepsIdsAndTagsSendsOnlyWhatIsMissingAndIsIdempotent) {
  other.save("unrelated", model_of({1}));
  const Version first = store.save("m", model_of({1, 2}), {{{"step", 1}}}, {{"best"}});
  const Version second = store.save("m", model_of({1, 2, 3}));
  EXPECT_THROW(store.copy({"m", "m:typo"}, other), NotFoundError);
  EXPECT_EQ(other.names(), Names{"unrelated"});
  for (int round = 0; round < 2; ++round) {
    const std::vector<Version> copied = store.copy({second, first}, other);
    EXPECT_EQ(copied.at(0).id, second.id);
    EXPECT_EQ(copied.at(1).created, first.created);
    EXPECT_EQ(other.log("m").size(), 2);
    EXPECT_EQ(other.usage().stored_bytes, 3000);
  }
  fs::remove_all(store.path());
  EXPECT_EQ(other.resolve("m:best").id, first.id);
  EXPECT_TRUE(same(other.load("m", {.verify = true}), model_of({1, 2, 3})));
}

TEST_F(Copying, AStoreMovedAsPlainFilesWorksWithoutItsIndexAndLocks) {
  store.save("m", model_of({1}));
  const Store moved(directory / "moved");
  fs::create_directory(moved.path());
  for (const char* part : {"format", "arena", "manifests", "refs"})
    fs::copy(store.path() / part, moved.path() / part);
  fs::remove_all(store.path());
  EXPECT_TRUE(same(moved.load("m", {.verify = true}), model_of({1})));
  EXPECT_EQ(moved.save("m", model_of({1, 2})).bytes_added, 1000);
}

TEST_F(Copying, AMirrorThatPrunesKeepsTheNewest) {
  for (int step = 1; step <= 5; ++step) save_step(store, step);
  for (int night = 0; night < 2; ++night) {
    copy_all();
    EXPECT_EQ(steps_in(other), "1=1 2=2 3=3 4=4 5=5");
    other.prune("run", 2);
    other.gc();
  }
  EXPECT_EQ(save_step(other, 6).number, 6);
}

TEST_F(Copying, OlderVersionsGoUnderTheNewestWhichIsCommittedAgainOnce) {
  for (int step = 1; step <= 4; ++step) save_step(store, step);
  store.copy({"run:v3"}, other);
  for (int round = 0; round < 2; ++round) {
    copy_all();
    EXPECT_EQ(steps_in(other), "1=3 2=1 3=2 4=3 5=4");
  }
}

TEST_F(Copying, AVersionThatAnEarlierCopyPutOutOfPlaceKeepsItsAge) {
  for (int step = 1; step <= 4; ++step) save_step(store, step);
  store.copy({"run:v2", "run:v3", "run:v4"}, other);
  store.copy({"run:v1"}, other);
  ASSERT_EQ(steps_in(other), "1=2 2=3 3=4 4=1 5=4");
  const Store third(directory / "third");
  other.copy({"run:v1"}, third);
  other.copy({"run:v4"}, third);
  EXPECT_EQ(steps_in(third), "1=2 2=1 3=2");
  other.copy({"run:v2"}, third);
  EXPECT_EQ(steps_in(third), "1=2 2=1 3=2 4=3");
  const Store fourth(directory / "fourth");
  other.copy({"run:v5", "run:v4", "run:v3", "run:v2", "run:v1"}, fourth);
  EXPECT_EQ(steps_in(fourth), "1=1 2=2 3=3 4=4");
}

TEST_F(Copying, ANewestThatTheSourceHasPrunedStaysAboveWhatCameBeforeIt) {
  store.tag(save_step(store, 1), "best");
  save_step(store, 2);
  store.copy({"run"}, other);
  save_step(store, 3);
  store.prune("run", 1);
  store.copy({"run:best"}, other);
  EXPECT_EQ(steps_in(other), "1=2 2=1 3=2");
}

TEST_F(Copying, WithNothingInCommonWhatIsCopiedIsNewerWhateverTheClocksSay) {
  save_step(store, 1), save_step(store, 2), save_step(other, 3);
  store.copy({"run:v1"}, other);
  EXPECT_EQ(steps_in(other), "1=3 2=1");
}

TEST_F(Copying, TheReportIsOfThisCallAlone) {
  store.save("m", model_of({1, 2}), {}, {{"best", "live"}});
  store.save("m", model_of({1, 3, 4}));
  TransferReport report = copy_all("m");
  EXPECT_EQ(report.moved_bytes, 4000);
  EXPECT_EQ(report.moved_bytes_each, (std::vector<std::uint64_t>{2000, 2000}));
  EXPECT_EQ(report.logical_bytes, 5000);
  EXPECT_EQ(report.moved_tags, (Names{"m:best", "m:live"}));
  store.tag("m", "live");
  report = copy_all("m");
  EXPECT_EQ(report.moved_bytes, 0);
  EXPECT_EQ(report.moved_tags, Names{"m:live"});
  EXPECT_EQ(other.resolve("m:live").number, 2);

  SimulatedDisk disk(directory);
  disk.decide = [](const Call& call) { return call.is_sync() ? proceeds : EROFS; };
  EXPECT_EQ(copy_all("m").moved_tags, Names());
}

TEST_F(Copying, OneCallReadsEachDistinctChunkOnceAndHeals) {
  store.save("m", Dict{{"w", chunks_of({1, 2})}});
  for (std::uint64_t seed = 0; seed < 19; ++seed) store.derive("m", {}, {{{"head", noise(seed, 100)}}});
  store.derive("m", "tuned", {{{"head", noise(99, 100)}}});
  std::vector<Ref> refs{"tuned"};
  for (const Version& version : store.log("m")) refs.emplace_back(version);
  const auto chunks_read = [&] {
    const std::uint64_t before = bytes_read();
    store.copy(refs, other);
    return (bytes_read() - before) / chunk;
  };
  EXPECT_EQ(chunks_read(), 2);
  EXPECT_EQ(chunks_read(), 2);
  rot(other, "m", "w");
  EXPECT_EQ(store.copy_with_report(refs, other).moved_bytes, chunk);
  EXPECT_TRUE(other.verify().ok());
  EXPECT_EQ(other.log("m").size(), 20);
}

TEST_F(Copying, ALongHistoryIsRewrittenFewTimes) {
  for (int step = 0; step < 500; ++step) save_step(store, step % 2);
  class Counter final : public QuickDisk {
   public:
    void rename(const std::string& from, const std::string& to) override {
      if (to.find("/refs/") != std::string::npos) history_bytes += fs::file_size(from);
      FileSystem::rename(from, to);
    }
    std::uint64_t history_bytes = 0;
  } counter;
  copy_all();
  EXPECT_EQ(steps_in(other), steps_in(store));
  EXPECT_LT(counter.history_bytes, 500 * 48 * 80);
}

/// One name in one store, as the manual describes it. A version is its step, which is also its time.
struct PlainRun {
  std::uint64_t counter = 0;
  std::map<std::uint64_t, int> steps;

  /// 0 if it is not here.
  std::uint64_t last_number_of(int step) const {
    std::uint64_t last = 0;
    for (const auto& version : steps) last = version.second == step ? version.first : last;
    return last;
  }

  /// The number in between whose two places this one stands, or 0.
  std::uint64_t stands_within(std::uint64_t number) const {
    for (const auto& [earlier, step] : steps) {
      if (earlier < number && last_number_of(step) > number && stands_within(earlier) == 0)
        return last_number_of(step);
    }
    return 0;
  }

  /// Its place, or for one that is out of place, that of the first later step.
  std::pair<std::uint64_t, int> age_of(int step) const {
    std::optional<std::pair<std::uint64_t, int>> age;
    for (const auto& [number, held] : steps) {
      if (held != step) continue;
      std::uint64_t place = stands_within(number);
      if (place == 0 || number == steps.rbegin()->first) return {last_number_of(step), INT_MAX};
      for (const auto& [earlier, later_step] : steps) {
        if (earlier < number && later_step > step && stands_within(earlier) == 0)
          place = std::min(place, last_number_of(later_step));
      }
      age = age.value_or(std::pair(place, step));
    }
    return age.value_or(std::pair(0, 0));
  }

  bool has_gap_around(int step) const {
    return std::ranges::adjacent_find(steps, [&](const auto& a, const auto& b) {
             return b.first > a.first + 1 && a.second < step && step < b.second;
           }) != steps.end();
  }

  void receive(const PlainRun& source, std::vector<std::uint64_t> numbers) {
    std::ranges::stable_sort(numbers, {},
                             [&](std::uint64_t number) { return source.age_of(source.steps.at(number)); });
    const PlainRun before = *this;
    std::optional<int> former_newest;
    for (const std::uint64_t number : numbers) {
      const int step = source.steps.at(number);
      if (last_number_of(step) != 0) continue;
      bool older = false;
      bool both_hold_a_later_one = false;
      for (const auto& [ours, held] : before.steps) {
        const bool shared = source.last_number_of(held) != 0 ||
                            (ours == before.steps.rbegin()->first && source.has_gap_around(held));
        older |= shared && step != source.steps.rbegin()->second &&
                 (held > step || source.age_of(held) > source.age_of(step));
        both_hold_a_later_one |=
            ours > number && source.steps.contains(ours) && source.steps.at(ours) == held;
      }
      if (older && both_hold_a_later_one && !steps.contains(number)) {
        steps[number] = step;
        continue;
      }
      if (older && !former_newest) former_newest = steps.rbegin()->second;
      if (!older && former_newest) steps[++counter] = *std::exchange(former_newest, std::nullopt);
      steps[++counter] = step;
    }
    if (former_newest) steps[++counter] = *former_newest;
  }

  std::string text() const {
    Names all;
    for (const auto& [number, step] : steps) all.push_back(cat(number, "=", step));
    return join(all, " ");
  }
};

TEST_F(Copying, RandomSavesCopiesAndPrunesOnBothSidesMatchAPlainModel) {
  const std::array stores = {store, other};
  for (unsigned seed = 0; seed < effort(20, 500); ++seed) {
    for (const Store& holder : stores) fs::remove_all(holder.path());
    std::array<PlainRun, 2> plain;
    std::mt19937 random(seed);
    for (int step = 0; step < 40; ++step) {
      // Half of the runs are a mirror's, where numbers can stay in step.
      const std::size_t side = random() % 2;
      PlainRun& here = plain[side];
      const auto action = random() % 4;
      if (action == 0 || here.steps.empty()) {
        if (side == 1 && seed % 2 == 0) continue;
        save_step(stores[side], here.steps[++here.counter] = step);
      } else if (action == 1) {
        const std::size_t keep = 1 + random() % 4;
        stores[side].prune("run", keep);
        while (here.steps.size() > keep) here.steps.erase(here.steps.begin());
      } else {
        std::vector<std::uint64_t> numbers;
        std::vector<Ref> refs;
        for (const auto& version : here.steps) {
          if (action == 2 || random() % 3 == 0)
            refs.emplace_back(cat("run:v", numbers.emplace_back(version.first)));
        }
        PlainRun& there = plain[1 - side];
        const int newest = there.steps.empty() ? -1 : there.steps.rbegin()->second;
        SCOPED_TRACE(cat("seed ", seed, ": ", numbers.size(), " of ", here.text(), " onto ", there.text()));
        const std::vector<Version> copies = stores[side].copy(refs, stores[1 - side]);
        there.receive(here, numbers);
        for (std::size_t i = 0; i < copies.size(); ++i)
          ASSERT_EQ(there.steps.at(copies[i].number), here.steps.at(numbers[i]))
              << steps_in(stores[1 - side]) << " for " << there.text();
        // Whatever the rules above: a mirror's newest never goes back to an earlier step.
        if (seed % 2 == 0 && side == 0 && !there.steps.empty()) {
          ASSERT_GE(there.steps.rbegin()->second, newest) << seed << ", " << step;
        }
      }
      for (const std::size_t i : {0, 1}) {
        ASSERT_EQ(plain[i].steps.empty() ? "" : steps_in(stores[i]), plain[i].text()) << seed << ", " << step;
      }
    }
  }
}

}  // namespace
}  // namespace mstore::test
