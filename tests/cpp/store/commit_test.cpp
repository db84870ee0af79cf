// A commit never spoils another, and is never acknowledged without its bytes. Several processes may ingest
// for it.

#include <unistd.h>

#include <cstring>

#include "api/sources.hpp"
#include "store/transaction.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

using Committing = Scratch;

TEST_F(Committing, ADeriveFromDamageLeavesAnEqualSoundVersionSound) {
  store.save("base", model_of({1, 2}));
  rot(store, "base", "1");
  const Version sound = store.save("prod", model_of({1, 3}));
  EXPECT_EQ(store.derive("base", "experiment", {model_of({3}), {"2"}}).id, sound.id);
  require_intact(store.load("prod", {.verify = true}));
  require_intact(store.load("experiment", {.verify = true}));
}

/// A tensor that is written to between being hashed and being stored.
class ChangingTensor final : public QuickDisk {
 public:
  explicit ChangingTensor(TensorView tensor) : tensor_(std::move(tensor)) {}

  os::File create(const std::string& path) override {
    tensor_.span<std::uint8_t>()[0] += std::exchange(step_, 0);
    return FileSystem::create(path);
  }

 private:
  TensorView tensor_;
  std::uint8_t step_ = 1;
};

TEST_F(Committing, ASaveOfChangingMemoryLeavesAnEqualSoundVersionSound) {
  store.save("first", Dict());
  const TensorView tensor = noise(1, 1000);
  const ChangingTensor disk(tensor);
  // It looks for the chunk before the sound save has stored it.
  Writer torn = store.writer("torn");
  torn.add("1", tensor);
  const Version sound = store.save("sound", model_of({1}));
  EXPECT_EQ(torn.commit().id, sound.id);
  require_intact(store.load("sound", {.verify = true}));
}

TEST_F(Committing, TwoCopiesWithDifferentDamageMakeOneSoundManifest) {
  store.save("first", Dict());
  // Written at once, so that each has both chunks for itself.
  std::array writers = {store.writer("a"), store.writer("b", {{{"note", 1}}})};
  for (Writer& writer : writers) writer.add("1", noise(1, 1000)), writer.add("2", noise(2, 1000));
  for (Writer& writer : writers) writer.commit();
  rot(store, "a", "1");
  rot(store, "b", "2");
  EXPECT_EQ(store.derive("a", "c", {{}, {}, {{{"note", 1}}}}).id, store.resolve("b").id);
  require_intact(store.load("b", {.verify = true}));
}

TEST_F(Committing, IsRefusedOnceItsSegmentsHaveBeenDeleted) {
  const auto purge_locks_and_collect = [&] {
    fs::remove_all(store.path() / "locks");
    ASSERT_EQ(wait_for(spawn([&] { store.gc({.wait = std::chrono::seconds(0)}); })), 0);
  };
  const auto delete_all_in = [&](const char* folder) {
    for (const fs::path& file : files_in(store.path() / folder)) fs::remove(file);
  };
  const std::vector<std::function<void()>> mishaps = {
      purge_locks_and_collect, [&] { delete_all_in("arena"); }, [&] { delete_all_in("tmp"); }};
  for (const auto& mishap : mishaps) {
    for (const bool with_new_chunk : {false, true}) {
      if (&mishap == &mishaps.back() && !with_new_chunk) continue;
      store.save("old", model_of({1}));
      store.remove("old", true);
      Writer writer = store.writer("m");
      writer.add("1", noise(1, 1000));
      if (with_new_chunk)
        writer.add("2", noise(2 + static_cast<std::uint64_t>(&mishap - mishaps.data()), 1000));
      mishap();
      EXPECT_TRUE(mentions(message_of<ConflictError>([&] { writer.commit(); }), "were deleted"));
      EXPECT_EQ(store.names(), Names());
    }
  }
}

TEST_F(Committing, GoesThroughIfOnlyTheLocksWereDeleted) {
  Writer writer = store.writer("m");
  writer.add("1", noise(1, 1000));
  fs::remove_all(store.path() / "locks");
  require_intact(store.load(writer.commit(), {.verify = true}));
}

TEST_F(Committing, WhereverItLosesItsLockToAGcItIsWholeOrAbsent) {
  for (int moment = 0;; ++moment) {
    SCOPED_TRACE(moment);
    fs::remove_all(store.path());
    store.save("m", model_of({9}), {}, {{"live"}});
    store.save("old", model_of({1}));
    store.remove("old", true);
    int calls = 0;
    std::optional<Version> acknowledged;
    {
      SimulatedDisk disk(directory);
      disk.decide = [&](const Call& call) {
        const Outcome outcome = call.is_sync() ? does_nothing : proceeds;
        if (calls++ != moment) return outcome;
        fs::remove_all(store.path() / "locks");
        require(wait_for(spawn([&] {
                  const QuickDisk plain;
                  store.gc();
                })) == 0,
                "gc failed");
        return outcome;
      };
      try {
        acknowledged = store.save("m", model_of({1, 2}), {}, {{"live"}});
      } catch (const Error&) {
        // Which one depends on the file that was swept.
      }
    }
    EXPECT_EQ(store.resolve("m:live").number, acknowledged ? 2 : 1);
    EXPECT_EQ(store.resolve("m").number, acknowledged ? 2 : 1);
    EXPECT_TRUE(store.verify().ok());
    if (calls > moment) continue;
    EXPECT_GT(moment, 10);
    break;
  }
}

TEST_F(Committing, AGcThatLosesItsLockStopsRemoving) {
  store.save("old", model_of({1}));
  store.remove("old", true);
  {
    SimulatedDisk disk(directory);
    disk.decide = [&](const Call& call) {
      if (!call.syncs("manifests")) return proceeds;
      // A writer gets in, and shares a segment that gc has found dead.
      fs::remove_all(store.path() / "locks");
      require(wait_for(spawn([&] {
                const QuickDisk plain;
                store.save("m", model_of({1}));
              })) == 0,
              "no save");
      return proceeds;
    };
    EXPECT_TRUE(mentions(message_of<ConflictError>([&] { store.gc(); }), "gc has stopped"));
  }
  require_intact(store.load("m", {.verify = true}));
}

/// A rank of a job, which ingests its part and sends back where it went.
class Ranks : public Scratch {
 protected:
  pid_t start(const Dict& part, const fs::path& receipt) const {
    return spawn([&] {
      DescriptionBuilder builder{Attachments()};
      const Value tree = part;
      const std::vector<StorageData> storages = describe(builder, tree);
      Ingest ingest{StoreDirectory(store.path())};
      ingest.write(storages);
      const PlacedChunks& placed = ingest.hand_over();
      write_file(receipt, cat(raw(placed.shapes), raw(placed.digests), raw(placed.places)));
    });
  }

  static PlacedChunks read_receipt(const fs::path& path) {
    const std::string bytes = read_file(path);
    const std::size_t count = bytes.size() / (sizeof(ChunkShape) + sizeof(Digest) + sizeof(Location));
    PlacedChunks placed{std::vector<ChunkShape>(count), std::vector<Digest>(count), Placement(count)};
    const char* next = bytes.data();
    const auto fill = [&](auto& items) {
      std::memcpy(static_cast<void*>(items.data()), next, raw(items).size());
      next += raw(items).size();
    };
    fill(placed.shapes), fill(placed.digests), fill(placed.places);
    return placed;
  }

  template <typename T>
  static std::string_view raw(const std::vector<T>& items) {
    return text_of(std::as_bytes(std::span(items)));
  }
};

TEST_F(Ranks, TwoProcessesIngestForOneCommitWhileAGcWaits) {
  store.save("base", model_of({1}));
  const std::array parts = {model_of({1, 2}), Dict{{"w", chunks_of({3, 0, 4}, 77)}, {"5", noise(5, 1000)}}};
  Dict whole = parts[0];
  whole.members.insert(whole.members.end(), parts[1].members.begin(), parts[1].members.end());

  std::optional<ChangeLock> lock(std::in_place, StoreDirectory(store.path()));
  const pid_t collector = spawn([&] { store.gc(); });
  const std::array ranks = {start(parts[0], directory / "0"), start(parts[1], directory / "1")};
  for (const pid_t rank : ranks) ASSERT_EQ(wait_for(rank), 0);
  EXPECT_EQ(store.names(), Names{"base"});
  {
    DescriptionBuilder builder{Attachments()};
    describe(builder, whole);
    Transaction transaction(*lock, "m", {});
    const std::uint64_t read_before = bytes_read();
    for (const char* receipt : {"0", "1"}) transaction.ingest().adopt(read_receipt(directory / receipt));
    EXPECT_EQ(transaction.commit(builder.description()).id, save_file(whole, directory / "whole.mstore"));
    EXPECT_LT(bytes_read() - read_before, 10'000);
  }
  lock.reset();
  EXPECT_EQ(wait_for(collector), 0);
  EXPECT_TRUE(same(store.load("m", {.verify = true}), whole));
  EXPECT_EQ(store.usage().stored_bytes, 2 * chunk + 77 + 3000);
}

TEST_F(Ranks, WhatIsIngestedAndNeverCommittedIsFreedAndCannotBeAdoptedAfterwards) {
  {
    const ChangeLock lock{StoreDirectory(store.path())};
    ASSERT_EQ(wait_for(start(model_of({1}), directory / "0")), 0);
  }
  EXPECT_EQ(store.gc().removed_segments, 1);
  EXPECT_THROW(Ingest(StoreDirectory(store.path())).adopt(read_receipt(directory / "0")), ConflictError);
  EXPECT_EQ(litter_in(store), Names());
}

}  // namespace
}  // namespace mstore::test
