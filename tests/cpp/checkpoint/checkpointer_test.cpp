#include <cerrno>
#include <set>
#include <thread>

#include "checkpoint/capture.hpp"
#include "remote/remote_support.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

using Numbers = std::vector<std::uint64_t>;
using Checkpoints = WithRemote;

TEST_F(Checkpoints, EverySizeAndAlignmentIsCopiedAsItWas) {
  const TensorView memory = noise(1, 3 * chunk).clone();
  Dict tree;
  std::uint64_t offset = 0;
  for (const std::int64_t size : Dims{0, 1, 63, 1023, 1024, 1025, 1087, 1088, 65536, chunk, chunk + 1}) {
    tree.append(cat(size), TensorView(memory.buffer(), offset, DType::uint8, {size}));
    offset += static_cast<std::uint64_t>(size) + 3;
  }
  const Version plain = store.save("plain", tree);

  Checkpointer saver(store, "run");
  const std::shared_future<Version> saved = saver.save(tree);
  std::ranges::fill(memory.span<std::uint8_t>(), 0);
  EXPECT_EQ(saved.get().id, plain.id);
  EXPECT_EQ(saved.get().bytes_added, 0);
}

TEST(CaptureBuffers, AreKeptUntilTheyMustGrow) {
  CaptureBuffer buffer;
  *buffer.at_least(1000) = std::byte{7};
  EXPECT_EQ(*buffer.at_least(9000), std::byte{7});
  std::byte* const grown = buffer.at_least(chunk + 1);
  EXPECT_EQ(*grown, std::byte{0});
  grown[0] = grown[chunk] = std::byte{8};
  EXPECT_EQ(*buffer.at_least(10), std::byte{8});
}

TEST_F(Checkpoints, AFailedSnapshotIsThrownAtOnceAndSavesNothing) {
  struct Unplugged final : ByteReader {
    void read(std::uint64_t, std::span<std::byte>) const override { throw Error("the device has gone"); }
  };
  const Dict unreadable{{"w", TensorView::deferred(DType::uint8, {9}, std::make_shared<Unplugged>())}};
  Checkpointer saver(store, "run");
  EXPECT_EQ(message_of<Error>([&] { saver.save(unreadable); }), "the device has gone");
  EXPECT_EQ(saver.save(model_of({1})).get().number, 1);
}

TEST_F(Checkpoints, TheDestructorWaitsAndWarnsOfAFailure) {
  Checkpointer(store, "run").save(model_of({1}));
  EXPECT_EQ(numbers_of(store.log("run")), Numbers{1});
  {
    Checkpointer saver(store, "run");
    store.save("run", model_of({2}));
    saver.save(model_of({3}));
  }
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(mentions(warnings[0], "another job has saved v2"));
}

TEST_F(Checkpoints, ThreadsTakeTurns) {
  Checkpointer saver(store, "run", {.keep = 2, .remote = bucket});
  {
    std::vector<std::jthread> threads;
    for (std::uint64_t first : {10, 20, 30}) {
      threads.emplace_back([&saver, first] {
        saver.save(model_of({first}));
        EXPECT_TRUE(saver.latest());
        saver.save(model_of({first + 1}));
        saver.wait();
      });
    }
  }
  saver.close();
  EXPECT_EQ(numbers_of(store.log("run")), (Numbers{6, 5}));
  std::set<std::string> ids;
  for (const Version& version : bucket.log("run")) {
    EXPECT_NO_THROW(require_intact(bucket.load(version)));
    ids.insert(version.id);
  }
  EXPECT_EQ(ids.size(), 6);
}

TEST_F(Checkpoints, AfterAnyFailedCallTheJobGoesOnAndTakesNothingForARivals) {
  for (int victim = 0;; ++victim) {
    SCOPED_TRACE(victim);
    write_image({}, directory / "disk");
    const Store host(directory / "disk/store");
    host.save("run", model_of({1}));
    SimulatedDisk disk(directory / "disk");
    int calls = 0;
    // The index is a cache, whose failures are passed over.
    disk.decide = [&](const Call& call) {
      return !call.path.ends_with("index.db") && calls++ == victim ? EIO : 0;
    };
    Checkpointer saver(host, "run", {.keep = 1});
    saver.save(model_of({2}));
    const std::string complaint = message_of<SystemError>([&] { saver.wait(); });
    if (calls <= victim) {
      EXPECT_GT(victim, 10);
      break;
    }
    EXPECT_TRUE(mentions(complaint, "Input/output error"));
    require_intact(host.load("run"));
    saver.save(model_of({3}));
    saver.close();
    EXPECT_TRUE(host.log("run").size() == 1 && same(host.load("run"), model_of({3})));
    EXPECT_EQ(litter_in(host), Names());
  }
}

TEST_F(Checkpoints, WhicheverRequestFailsEachVersionIsPushedOnceBeforeItIsPruned) {
  for (const Fault fault : {Fault::error, Fault::lost_answer}) {
    for (std::size_t victim = 0;; victim += effort(3, 1)) {
      SCOPED_TRACE(cat(static_cast<int>(fault), " at ", victim));
      const Store host = new_store();
      const fs::path place = host.path().string() + "-remote";
      const auto link = std::make_shared<Meddler>(place);
      std::atomic<std::size_t> requests = 0;
      std::atomic<bool> is_out = true;
      link->decide = [&](const Request&) {
        const std::size_t position = requests++;
        return !is_out || position < victim ? Fault::none : position == victim ? fault : Fault::error;
      };
      Checkpointer saver(host, "run", {.keep = 1, .remote = RemoteAccess::make(link)});
      for (std::uint64_t step = 1; step <= 3; ++step) saver.save(model_of({step}));
      const bool is_pushed = saver.wait();

      const Remote remote(place);
      const Numbers there = remote.names().empty() ? Numbers() : numbers_of(remote.log("run"));
      const Numbers here = numbers_of(host.log("run"));
      EXPECT_LE(here.back(), there.size() + 1);
      EXPECT_TRUE(!is_pushed || there.size() == 3);
      const bool escaped = requests <= victim;
      is_out = false;
      saver.close();
      EXPECT_EQ(numbers_of(remote.log("run")), (Numbers{3, 2, 1}));
      EXPECT_EQ(numbers_of(host.log("run")), Numbers{3});
      EXPECT_TRUE(remote.verify().ok());
      if (!escaped) continue;
      EXPECT_GT(victim, 6);
      break;
    }
  }
}

}  // namespace
}  // namespace mstore::test
