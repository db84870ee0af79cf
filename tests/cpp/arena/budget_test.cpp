// What a long history costs in bytes, and what a model asks of its reader.

#include "arena/budget.hpp"

#include <sys/resource.h>

#include <cstring>
#include <numeric>
#include <random>

#include "store/snapshot.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

class Budgets : public Scratch {
 protected:
  static std::size_t segments_of(const Store& holder, const std::string& ref) {
    return open_snapshot(StoreDirectory(holder.path()), ref, true).model->segments().size();
  }

  static std::vector<std::uint64_t> seeds_below(std::size_t count) {
    std::vector<std::uint64_t> seeds(count);
    std::iota(seeds.begin(), seeds.end(), 0);
    return seeds;
  }

  static void limit(int resource, rlim_t value) {
    const rlimit both{value, value};
    require(::setrlimit(static_cast<__rlimit_resource>(resource), &both) == 0, "cannot set a limit");
  }

  const std::size_t allowed = budget::segments(0, Environment().segment_size);
};

TEST_F(Budgets, ALongHistoryCostsWhatItChanges) {
  constexpr std::int64_t size = 1000;
  const std::uint64_t changes = effort(250, 1000);
  for (const bool large_first : {true, false}) {
    fs::remove_all(store.path());
    Dict tree = model_of(seeds_below(changes * 6 / 10), size);
    tree.members.insert(large_first ? tree.members.begin() : tree.members.end(),
                        {"large", chunks_of({1, 2})});
    const std::uint64_t base = store.save("m", tree).bytes_added;
    std::mt19937 random(1);
    std::uint64_t added = 0;
    for (std::uint64_t step = 0; step < changes; ++step) {
      const Dict change{{cat(random() % (tree.members.size() - 1)), noise(10'000 + step, size)}};
      tree.set(change.members[0].key, change.members[0].value);
      added += (step % 8 == 0 ? store.save("m", tree) : store.derive("m", {}, {change})).bytes_added;
    }
    EXPECT_GT(added, changes * size) << "the history never reached the budget";
    EXPECT_LT(added, 2 * changes * size);
    EXPECT_LE(segments_of(store, "m"), allowed);
    EXPECT_EQ(store.derive("m", {}, {{}, {}, {{{"note", 1}}}}).bytes_added, 0);
    EXPECT_EQ(store.save("m", tree).bytes_added, 0);

    const GcReport estimate = store.gc({.dry_run = true});
    EXPECT_EQ(store.gc().repacked_segments, estimate.repacked_segments);
    EXPECT_EQ(store.usage().stored_bytes - base, changes * size);
    EXPECT_EQ(files_in(store.path() / "arena").size(), 2);
    EXPECT_EQ(store.gc().repacked_segments, 0);
    EXPECT_TRUE(store.verify().ok());
    EXPECT_TRUE(same(store.load("m"), tree));
  }
}

TEST_F(Budgets, TheSegmentsWithTheFewestBytesAreGivenUpWhereverTheyStand) {
  // The large ones come last, which is where a first come, first served budget would run out.
  Dict tree;
  for (std::uint64_t seed = 0; seed < allowed + 10; ++seed) {
    const Dict one = model_of({seed}, seed < 50 ? 128 : 20'000);
    store.save("one", one);
    tree.members.push_back(one.members[0]);
  }
  const std::uint64_t added = store.save("all", tree).bytes_added;
  EXPECT_EQ(added, (10 + allowed / 4 + 1) * 128);
  EXPECT_EQ(segments_of(store, "all"), allowed - allowed / 4);
  for (std::uint64_t seed = 1000; seed < 1000 + allowed / 4; ++seed)
    EXPECT_EQ(store.derive("all", {}, {model_of({seed}, 128)}).bytes_added, 128);
  require_intact(store.load("all", {.verify = true}));

  // A transfer plans by the same rule, and takes what it stores again from the store.
  const Store other(directory / "other");
  const std::vector<Version> ones = store.log("one");
  store.copy({ones.begin(), ones.end()}, other);
  const TransferReport report = store.copy_with_report({"all:v1"}, other);
  EXPECT_EQ(report.moved_bytes, 0);
  EXPECT_EQ(report.versions[0].bytes_added, added);
  require_intact(other.load("all", {.verify = true}));
}

const Environment one_large_segment{.segment_size = std::uint64_t{1} << 40};

/// Places a model whose chunks `held` gives, and returns how many were stored.
std::uint64_t place_again(const std::vector<ChunkShape>& shapes, Placement& places,
                          const std::vector<std::optional<Location>>& held) {
  std::vector<Digest> digests;
  while (digests.size() < shapes.size()) digests.push_back({digests.size(), 1});
  Location end{Digest::random(), chunk};
  std::uint64_t stored = 0;
  places = budget::place(shapes, digests, held, one_large_segment, [&](std::size_t, std::uint64_t) {
    ++stored;
    return std::exchange(end, end.next());
  });
  return stored;
}

TEST_F(Budgets, SmallChangesStayCheapWhenLargeSegmentsFillTheBudget) {
  std::vector<ChunkShape> shapes;
  Placement places;
  for (std::size_t segment = 0; segment < allowed - 2; ++segment) {
    for (std::uint64_t i = 0; i < 10; ++i) {
      shapes.push_back({chunk, 0});
      places.push_back({{segment, 1}, (i + 1) * chunk});
    }
  }
  const std::uint64_t changes = effort(600, 3000);
  std::uint64_t stored = 0;
  for (std::uint64_t step = 0; step < changes; ++step) {
    std::vector<std::optional<Location>> held(places.begin(), places.end());
    held.emplace_back();
    shapes.push_back({64, 0});
    stored += place_again(shapes, places, held);
  }
  // Room is made now and then, at the cost of two or three of the large ones.
  EXPECT_LT(stored, 8 * changes + 10 * allowed / 4);
  EXPECT_TRUE(budget::Spread::of(shapes, places, one_large_segment).within_budgets());
}

TEST_F(Budgets, TheShortestRunsAreGivenUpWhereverTheyStand) {
  // Runs of one chunk, and behind them, in the same storage, runs of twenty.
  const std::uint64_t short_runs = one_large_segment.most_runs;
  const std::uint64_t chunks = short_runs + 100 * 20;
  std::vector<ChunkShape> shapes;
  std::vector<std::optional<Location>> held;
  for (std::uint64_t i = 0; i < chunks; ++i) {
    shapes.push_back({chunks * chunk, i});
    held.emplace_back(Location{{1 + (i < short_runs ? i : (i - short_runs) / 20) % 2, 0}, (i + 1) * chunk});
  }
  Placement places;
  EXPECT_LT(place_again(shapes, places, held), 200);
  EXPECT_TRUE(budget::Spread::of(shapes, places, one_large_segment).within_budgets());
  EXPECT_TRUE(std::equal(places.begin() + short_runs, places.end(), held.begin() + short_runs));
  EXPECT_EQ(place_again(shapes, places, {places.begin(), places.end()}), 0);
}

TEST_F(Budgets, ZerosAreNoRunsAndAreStoredOnlyWhereTheyPartTooMany) {
  std::vector<ChunkShape> shapes;
  std::vector<std::optional<Location>> held;
  const auto add_storage = [&](const std::vector<bool>& stored) {
    for (std::uint64_t i = 0; i < stored.size(); ++i) {
      shapes.push_back({stored.size() * chunk, i});
      held.emplace_back(stored[i] ? Location{{1, 1}, shapes.size() * chunk} : Location());
    }
  };
  for (std::size_t i = 0; i < 2 * one_large_segment.most_runs; ++i) add_storage({false, true, false});
  for (std::size_t i = 0; i < one_large_segment.most_runs; ++i)
    add_storage({true, false, false, false, true});
  Placement places;
  EXPECT_EQ(place_again(shapes, places, held), 0);
  for (int i = 0; i < 100; ++i) add_storage({true, false, true});
  // The short gaps first, then as many long ones as the headroom takes.
  EXPECT_EQ(place_again(shapes, places, held), 100 * 3 + 64 * 5);
  EXPECT_TRUE(budget::Spread::of(shapes, places, one_large_segment).within_budgets());
}

/// All chunks are equal, so that each one starts a run.
class Ones final : public ByteReader {
 public:
  void read(std::uint64_t, std::span<std::byte> out) const override {
    std::memset(out.data(), 1, out.size());
  }
};

TEST_F(Budgets, AVersionHasFewRunsHoweverItsChunksRepeatAndTheNextPaysNothingForThem) {
  constexpr std::int64_t chunks = 70;
  const EnvironmentScope few_runs({.file_system = &quick_disk, .most_runs = 64});
  Dict tree{{"w", TensorView::deferred(DType::uint8, {chunks * chunk}, std::make_shared<Ones>())}};
  EXPECT_LT(store.save("m", tree).bytes_added, 14 * chunk);
  store.gc();
  const Store other(directory / "other");
  EXPECT_EQ(store.copy_with_report({"m"}, other).moved_bytes, chunk);
  tree.set("x", noise(1, 10));
  EXPECT_EQ(store.save("m", tree).bytes_added, 10);
  EXPECT_EQ(store.copy({"m"}, other)[0].bytes_added, 10);
  for (const Store& holder : {store, other}) {
    const Snapshot snapshot = open_snapshot(StoreDirectory(holder.path()), "m", true);
    EXPECT_LE(snapshot.model->runs(0, 0, chunks * chunk).size(), 65);
    const TensorView view = holder.open("m", {.verify = true})["w"];
    for (const std::int64_t i : {0, 1, 6, 7, 8, 64, 69})
      EXPECT_EQ(view.data()[i * chunk + 12345], std::byte{1});
  }
}

TEST_F(Budgets, AModelOfMoreSegmentsThanDescriptorsIsSavedCopiedAndOpenedAndOutlivesGc) {
  EXPECT_EQ(wait_for(spawn([&] {
              limit(RLIMIT_NOFILE, 1024);
              const QuickDisk small_segments(1000);
              const Dict tree = model_of(seeds_below(1500));
              store.save("m", tree);
              require(segments_of(store, "m") == 1500, "the segments are not one for each tensor");
              require(store.save("again", tree).bytes_added == 0, "nothing was shared");
              const Store other(directory / "other");
              store.copy({"m"}, other);
              require(other.gc().freed_bytes == 0 && other.verify().ok(), "the copy is damaged");
              std::vector<Model> untouched;
              for (const Mode mode : {Mode::readonly, Mode::private_, Mode::copy}) {
                require_intact(other.load("m", {mode, true}));
                untouched.push_back(other.open("m", {mode}));
              }
              other.remove("m", true);
              require(other.gc().removed_segments == 1500, "gc kept a segment");
              for (const Model& model : untouched)
                require(model.verify().ok() && same(model.tree(), tree), "lost");
            })),
            0);
}

TEST_F(Budgets, AModelTakesAddressesInProportionToItself) {
  Dict equal;
  for (int i = 0; i < 65; ++i) equal.append(cat(i), noise(1, 16 << 10));
  store.save("large",
             Dict{{"before", noise(2, 8 * chunk)}, {"equal", equal}, {"after", noise(3, 8 * chunk)}});
  store.save("equal", equal);
  const Value tree = store.load("equal", {Mode::private_, true});
  EXPECT_TRUE(same(tree, equal));
  const Mapped mapped = mapped_under(store.path() / "arena");
  EXPECT_EQ(mapped.areas, 65);
  EXPECT_LT(mapped.bytes, 65 * (16 << 10) * 10);
}

TEST_F(Budgets, AModelTakesFewMappingsInWhateverOrderItIsRead) {
  std::array<List, 2> twins;
  for (List& twin : twins) {
    for (std::uint64_t seed = 0; seed < 2000; ++seed) twin.items.emplace_back(noise(seed, 5000));
  }
  store.save("m", List{{twins[0], twins[1]}});
  for (const int order : {0, 1, 2}) {
    const Model model = store.open("m");
    Names names = model.names();
    if (order == 1) std::ranges::reverse(names);
    if (order == 2) std::ranges::shuffle(names, std::mt19937(1));
    for (const std::string& name : names)
      ASSERT_TRUE(same(model[name], twins[0].items[std::stoul(name.substr(2))])) << name;
    const Mapped mapped = mapped_under(store.path() / "arena");
    EXPECT_LT(mapped.areas, order == 0 ? 20 : 600) << order;
    EXPECT_LT(mapped.bytes, 5 * 2 * 2000 * 5000) << order;
  }
}

TEST_F(Budgets, ASaveTakesLittleMoreDiskThanItAdds) {
  std::vector<std::uint64_t> seeds = seeds_below(24);
  store.save("m", Dict{{"w", chunks_of(seeds)}});
  seeds[0] = 100, seeds[1] = 101;
  std::uint64_t peak = 0;
  const Monitor watcher([&](const Progress&) {
    for (const fs::path& file : files_in(store.path() / "tmp")) peak = std::max(peak, fs::file_size(file));
  });
  EXPECT_EQ(store.save("m", Dict{{"w", chunks_of(seeds)}}).bytes_added, 2 * chunk);
  EXPECT_GE(peak, 2 * chunk);
  EXPECT_LE(peak, 4 * chunk);
}

}  // namespace
}  // namespace mstore::test
