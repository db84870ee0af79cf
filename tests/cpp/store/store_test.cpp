// Changing a store: derive, diff, usage, gc and the writer.

#include "arena/placement.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

using Deriving = Scratch;

TEST_F(Deriving, ReadsAndWritesNoUnchangedByte) {
  Dict base = model_of({1, 2}, chunk + 100);
  base.set("3", noise(3, 500));
  store.save("m", base, {{{"kept", 1}, {"step", 1}}, {{"a.txt", Bytes("a")}}});
  // Anything that read these would notice, and either fail or store them afresh under another id.
  for (const char* name : {"1", "2"}) rot(store, "m", name);
  const Version derived = store.derive("m", {}, {{{"3", noise(4, 500)}}, {}, {{{"step", 2}}, {}}});
  EXPECT_EQ(derived.bytes_added, 500);
  base.set("3", noise(4, 500));
  EXPECT_EQ(derived.id, save_file(base, directory / "same.mstore",
                                  {{{"kept", 1}, {"step", 2}}, {{"a.txt", Bytes("a")}}}));
  EXPECT_EQ(store.verify(Ref(derived)).damaged.size(), 2);
}

TEST_F(Deriving, TiedNamesFollowAndARemovedViewLeavesNoBytes) {
  const TensorView tied = noise(1, 100);
  const TensorView flat = noise(2, 300);
  const TensorView front(flat.buffer(), 0, DType::uint8, {100});
  store.save("m", Dict{{"in", tied},
                       {"out", tied},
                       {"front", front},
                       {"back", TensorView(flat.buffer(), 100, DType::uint8, {200})}});
  const TensorView fresh = noise(3, 100);
  const Version derived = store.derive("m", "tuned", {{{"in", fresh}}, {"back"}});
  EXPECT_EQ(derived.id, store.save("expected", Dict{{"in", fresh}, {"out", fresh}, {"front", front}}).id);
  EXPECT_EQ(store.open("tuned").sizes().stored_bytes, 200);
  EXPECT_THROW(store.derive("m", {}, {{}, {"absent"}}), NotFoundError);
}

TEST_F(Deriving, FromABareNameNoticesACommitInBetween) {
  store.save("m", model_of({1}));
  bool intruded = false;
  const Monitor intruder([&](const Progress&) {
    if (!std::exchange(intruded, true)) store.save("m", model_of({2}));
  });
  EXPECT_THROW(store.derive("m", {}, {model_of({3})}), ConflictError);
  EXPECT_EQ(store.log("m").size(), 2);
  EXPECT_EQ(litter_in(store), Names());
}

using Refs = Scratch;

TEST_F(Refs, ANumberWithAnIdNamesOnlyThatModel) {
  const Version ours = store.save("m", model_of({1}), {}, {{"best"}});
  store.save("m", model_of({1}));
  EXPECT_EQ(store.resolve("m:v1@" + ours.id).number, 1);
  EXPECT_EQ(store.resolve("m:v2@" + ours.id.substr(0, 4)).number, 2);

  const Version theirs = Store(directory / "other").save("m", model_of({2}));
  const std::string refusal = message_of<NotFoundError>([&] { store.load("m:v1@" + theirs.id); });
  for (const std::string& part : Names{ours.id, theirs.id, "another store"})
    EXPECT_TRUE(mentions(refusal, part));
  EXPECT_THROW(store.remove("m:v1@" + theirs.id), NotFoundError);
  EXPECT_THROW(store.resolve("m:v3@" + ours.id), NotFoundError);
  EXPECT_EQ(store.log("m").size(), 2);
  for (const char* malformed : {"m:v1@", "m:v1@xyz", "m:best@ab", "m@ab:v1", "m:@ab", "m:v1@a@b", "m:", "m@"})
    EXPECT_THROW(store.resolve(malformed), ArgumentError) << malformed;
}

using Comparing = Scratch;

TEST_F(Comparing, NamesEveryKindOfChangeWithoutReadingTensors) {
  const auto floats = [](float last) { return TensorView::of<float>({3, last}, {2}); };
  store.save("m", Dict{{"kept", noise(1, 99)}, {"gone", noise(2, 9)}, {"w", floats(4)}, {"epoch", 1}},
             {{{"lr", 0.1}, {"old", 1}}, {{"a", Bytes("1")}}});
  store.save("m", Dict{{"kept", noise(1, 99)}, {"w", floats(5)}, {"new", noise(3, 9)}, {"epoch", 2}},
             {{{"lr", 0.2}}, {{"a", Bytes("2")}, {"b", Bytes("")}}});
  const DiffReport report = store.diff("m:v1", "m:v2", true);
  EXPECT_EQ(std::vector({report.tensors.added, report.tensors.removed, report.tensors.changed,
                         report.values.changed, report.metadata.changed, report.metadata.removed,
                         report.files.changed, report.files.added}),
            (std::vector<Names>{{"new"}, {"gone"}, {"w"}, {"epoch"}, {"lr"}, {"old"}, {"a"}, {"b"}}));
  EXPECT_EQ(report.sizes.at(0).changed_elements, 1);
  EXPECT_DOUBLE_EQ(report.sizes.at(0).relative, 0.2);

  // In copy mode, any read of the emptied segments would throw.
  const Model a = store.open("m:v1", {Mode::copy});
  const Model b = store.open("m:v2", {Mode::copy});
  for (const fs::path& segment : files_in(store.path() / "arena")) fs::resize_file(segment, 0);
  EXPECT_EQ(diff(a, b).tensors.changed, Names{"w"});
  EXPECT_TRUE(diff(a, a).identical);
}

using Collecting = Scratch;

TEST_F(Collecting, UsageForetellsWhatRemovingEachNameFrees) {
  store.save("base", model_of({1, 2, 3, 4, 5}));
  store.save("most", model_of({1, 2, 3, 4, 6}));
  store.save("wide", model_of({7, 8, 9, 10}));
  store.save("few", model_of({7, 11}));
  store.save("alias", model_of({7, 11}));
  const UsageReport usage = store.usage();
  EXPECT_EQ(usage.logical_bytes, 18'000);
  EXPECT_EQ(usage.stored_bytes, 11'000);
  std::string figures;
  for (const NameUsage& name : usage.names) {
    figures += cat(name.name, " ", name.exclusive_bytes, " ", name.freeable_bytes, ", ");
    const Store trial(directory / name.name);
    fs::copy(store.path(), trial.path(), fs::copy_options::recursive);
    trial.remove(name.name, true);
    const UsageReport before = trial.usage();
    const GcReport estimate = trial.gc({.dry_run = true});
    EXPECT_EQ(trial.usage().disk_bytes, before.disk_bytes);
    const GcReport report = trial.gc();
    const UsageReport after = trial.usage();
    EXPECT_EQ(usage.stored_bytes - after.stored_bytes, name.freeable_bytes) << name.name;
    EXPECT_EQ(report.dead_bytes, name.exclusive_bytes - name.freeable_bytes) << name.name;
    EXPECT_EQ(report.dead_bytes, estimate.dead_bytes) << name.name;
    EXPECT_EQ(report.freed_bytes, before.disk_bytes - after.disk_bytes) << name.name;
  }
  EXPECT_EQ(figures, "alias 0 0, base 1000 0, few 0 0, most 1000 1000, wide 3000 3000, ");
}

TEST_F(Collecting, RepackingKeepsALongStorageInOneMappableRun) {
  const Dict kept{{"small", noise(9, 100)}, {"w", chunks_of({1, 2}, 300)}};
  store.save("m", Dict{{"dropped", chunks_of({3, 4, 5})}, {"kept", kept}});
  store.save("m", kept);
  store.prune("m", 1);
  EXPECT_EQ(store.gc().repacked_segments, 1);
  EXPECT_EQ(store.open("m").locate("w").value().offset % mappable_alignment, 0);
  EXPECT_TRUE(same(store.load("m"), kept));
  EXPECT_EQ(store.gc().freed_bytes, 0);
}

TEST_F(Collecting, MergesWhatTwoWritersStoredAtOnce) {
  Writer slow = store.writer("a");
  slow.add("1", noise(1, 1000));
  store.save("b", model_of({1, 2}));
  slow.commit();
  EXPECT_EQ(store.usage().stored_bytes, 3000);
  store.gc();
  EXPECT_EQ(store.usage().stored_bytes, 2000);
  EXPECT_TRUE(store.verify().ok());
}

TEST_F(Collecting, NeverTouchesADirectoryThatIsNotAStore) {
  EXPECT_EQ(store.gc().freed_bytes, 0);
  EXPECT_THROW(store.load("m"), NotFoundError);
  EXPECT_FALSE(fs::exists(store.path()));
  fs::create_directories(store.path() / "tmp");
  write_file(store.path() / "tmp" / "thesis.tex", "mine");
  EXPECT_THROW(store.gc(), FormatError);
  EXPECT_THROW(store.save("m", Dict()), FormatError);
  EXPECT_EQ(read_file(store.path() / "tmp" / "thesis.tex"), "mine");
}

using Verifying = Scratch;

TEST_F(Verifying, DamageThatManyVersionsShareIsReadOnceAndNamesThemAll) {
  constexpr std::int64_t size = 60'000;
  store.save("m", model_of({1}, size));
  Names refs{"m:v1"};
  while (refs.size() < 200) refs.push_back(store.derive("m", {}, {{}, {}, {{{"step", refs.size()}}}}).ref());
  rot(store, "m", "1");
  const std::uint64_t before = bytes_read();
  const VerifyReport report = store.verify();
  EXPECT_LT(bytes_read() - before, size + refs.size() * 1000);
  ASSERT_EQ(report.damaged.size(), 1);
  EXPECT_EQ(report.damaged[0].versions, refs);
}

using Writing = Scratch;

TEST_F(Writing, AWriterConsumesEachValueAndNeverTies) {
  Writer writer = store.writer("m");
  const TensorView reused = noise(1, 100'000);
  writer.add("1", reused);
  noise(2, 100'000).read(0, {reused.buffer().data, 100'000});
  writer.add("2", reused);
  EXPECT_THROW(writer.add("2", reused), Error);
  EXPECT_EQ(store.names(), Names());
  EXPECT_EQ(writer.commit().id, store.save("whole", model_of({1, 2}, 100'000)).id);
  EXPECT_THROW(writer.add("3", reused), ArgumentError);
}

TEST_F(Writing, ASaveThatIsStoppedLeavesNothing) {
  store.save("m", model_of({1}));
  store.writer("m").add("2", noise(2, 3 * chunk));
  EXPECT_THROW(store.save("m", model_of({2}), {}, {{}, Expect::absent()}), ConflictError);
  for (const std::string_view moment : {"saving", "committing"}) {
    const Monitor impatient([&](const Progress& progress) { require(progress.activity != moment, "stop"); });
    EXPECT_THROW(store.save("m", model_of({2}, 3 * chunk)), std::logic_error);
  }
  EXPECT_EQ(store.log("m").size(), 1);
  EXPECT_EQ(litter_in(store), Names());
}

TEST_F(Writing, RealSyncsSucceedAndNoPreallocatedBlockOutlivesTheSave) {
  const EnvironmentScope real_disk({});
  const Dict model{{"w", chunks_of({1, 2, 0, 0, 0, 0})}};
  store.save("m", model);
  store.gc();
  EXPECT_LT(fs::file_size(files_in(store.path() / "arena").at(0)), 2 * chunk + 70'000);
  EXPECT_TRUE(same(store.load("m"), model));
}

TEST_F(Writing, AStreamedModelTakesASegmentWheneverOneIsFull) {
  constexpr std::uint64_t chunks = 7;
  const QuickDisk small_segments(3 * chunk);
  Writer writer = store.writer("m");
  for (std::uint64_t seed = 0; seed < chunks; ++seed) writer.add(cat(seed), noise(seed, chunk));
  writer.add("00", noise(0, chunk));
  EXPECT_EQ(writer.commit().bytes_added, chunks * chunk);
  EXPECT_EQ(files_in(store.path() / "arena").size(), 3);
  require_intact(store.load("m", {.verify = true}));
}

}  // namespace
}  // namespace mstore::test
