// The mover, with a source as unruly as a network.

#include "transfer/transfer.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "store/commit.hpp"
#include "store/snapshot.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

/// Gives its chunks late, shuffled, some twice, and from four threads of its own.
class UnrulySource final : public ChunkSource {
 public:
  explicit UnrulySource(const StoredModel& model) : model_(model) {}

  void fetch(std::span<const WantedChunk> wanted, ChunkReceiver& receiver) override {
    asked.insert(asked.end(), wanted.begin(), wanted.end());
    std::vector<std::size_t> order(wanted.size() + wanted.size() / 8);
    for (std::size_t i = 0; i < order.size(); ++i) order[i] = i % wanted.size();
    std::ranges::shuffle(order, std::mt19937(1));
    const std::vector<ChunkShape> shapes = model_.manifest().catalog().shapes();
    std::atomic<std::size_t> next = 0;
    const auto work = [&] {
      for (std::size_t turn = next++; turn < order.size(); turn = next++) {
        std::this_thread::sleep_for(std::chrono::microseconds(turn * 7919 % 500));
        const WantedChunk& chunk = wanted[order[turn]];
        const ChunkRecord record = model_.chunk(chunk.number, shapes[chunk.number]);
        std::vector<std::byte> bytes(chunk.length);
        model_.segments()[record.segment].read(record.offset, bytes);
        if (!meddle || meddle(chunk, bytes, receiver))
          receiver.take(std::array{ArrivingChunk{order[turn], bytes}});
      }
    };
    std::vector<std::future<void>> threads;
    while (threads.size() < 4) threads.push_back(std::async(std::launch::async, work));
    for (std::future<void>& thread : threads) {
      while (thread.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) receiver.report();
      thread.get();
    }
  }

  std::string damage_to(const WantedChunk& chunk) const override {
    return cat("chunk ", chunk.number, " is bad");
  }

  /// False leaves the chunk out.
  std::function<bool(const WantedChunk&, std::vector<std::byte>&, ChunkReceiver&)> meddle;
  std::vector<WantedChunk> asked;

 private:
  const StoredModel& model_;
};

class TransferThreads : public Scratch {
 protected:
  TransferThreads() {
    std::vector<std::uint64_t> seeds(300);
    std::iota(seeds.begin(), seeds.end(), 100);
    tree = {{"small", model_of(seeds, 10'001)},
            {"long", chunks_of({1, 2, 3}, 500)},
            {"equal", model_of({100}, 10'001)},
            {"mixed", chunks_of({4, 0, 1, 4}, 9)}};
    origin.save("m", tree, {{{"step", 1}}, {{"a.txt", Bytes("a")}}});
    model = open_snapshot(StoreDirectory(origin.path()), "m", true).model;
  }

  Transfer::Receipt bring(ChunkSource& source) const {
    const Catalog catalog = Catalog::decode(model->manifest().catalog().encode(), "the wire");
    Transfer transfer{StoreDirectory(store.path())};
    const Transfer::Receipt receipt = transfer.receive(catalog, source);
    HistoryUpdate update(transfer.lock(), "m");
    update.write(std::array{update.history().append(catalog.id, commit_time(), receipt.bytes_added)});
    return receipt;
  }

  static std::string body_of_only_segment(const Store& holder) {
    const std::vector<fs::path> segments = files_in(holder.path() / "arena");
    require(segments.size() == 1, "there are several segments");
    return read_file(segments[0]).substr(header_size);
  }

  const Store origin{directory / "origin"};
  Dict tree;
  std::shared_ptr<const StoredModel> model;
};

TEST_F(TransferThreads, ChunksInAnyOrderGiveTheSegmentThatASaveGives) {
  UnrulySource source(*model);
  EXPECT_EQ(bring(source).moved_bytes, origin.resolve("m").bytes_added);
  EXPECT_EQ(source.asked.size(), 300 + 4 + 2 + 1);
  EXPECT_TRUE(body_of_only_segment(store) == body_of_only_segment(origin));
  EXPECT_TRUE(same(store.load("m", {.verify = true}), tree));
  EXPECT_TRUE(store.open("m").locate("long"));
}

TEST_F(TransferThreads, PastItsBuffersAndAcrossSegmentsTheBytesAreStillRight) {
  std::vector<std::uint64_t> seeds(40);
  std::iota(seeds.begin(), seeds.end(), 1);
  tree = {{"w", chunks_of(seeds, 5)}};
  origin.save("m", tree);
  model = open_snapshot(StoreDirectory(origin.path()), "m", true).model;
  for (const std::uint64_t segment_size : {std::uint64_t{1} << 30, std::uint64_t{8} << 20}) {
    fs::remove_all(store.path());
    const QuickDisk disk(segment_size);
    UnrulySource source(*model);
    bring(source);
    EXPECT_EQ(files_in(store.path() / "arena").size(), divide_up(40 * chunk, segment_size));
    EXPECT_TRUE(store.verify().ok());
    EXPECT_TRUE(same(store.load("m"), tree));
  }
}

TEST_F(TransferThreads, OnlyWhatIsMissingOrDamagedIsAskedFor) {
  store.save("other", Dict{{"small", *tree.find("small")}, {"w", chunks_of({1, 2, 4})}});
  rot(store, "other", "small/123");
  UnrulySource source(*model);
  EXPECT_EQ(bring(source).moved_bytes, 10'001 + chunk + 500 + 9 + 1);
  EXPECT_TRUE(same(store.load("m", {.verify = true}), tree));
  source.asked.clear();
  EXPECT_EQ(bring(source).moved_bytes, 0);
  EXPECT_TRUE(source.asked.empty());
}

TEST_F(TransferThreads, AWrongShortOrMissingChunkFailsItAndLeavesNothing) {
  using Harm = std::function<bool(std::vector<std::byte>&)>;
  const std::vector<std::pair<Harm, std::string>> harms = {
      {[](std::vector<std::byte>& bytes) { return bytes[5] ^= std::byte{1}, true; }, "chunk 77 is bad"},
      {[](std::vector<std::byte>& bytes) { return bytes.pop_back(), true; }, "chunk 77 is bad"},
      {[](std::vector<std::byte>&) { return false; }, "never arrived"}};
  for (const auto& harm : harms) {
    UnrulySource source(*model);
    source.meddle = [&](const WantedChunk& wanted, std::vector<std::byte>& bytes, ChunkReceiver&) {
      return wanted.number != 77 || harm.first(bytes);
    };
    EXPECT_TRUE(mentions(message_of<CorruptError>([&] { bring(source); }), harm.second));
    EXPECT_EQ(store.names(), Names());
    EXPECT_EQ(litter_in(store), Names());
  }
}

TEST_F(TransferThreads, TheMonitorStopsASourceThatHasStalled) {
  UnrulySource source(*model);
  source.meddle = [](const WantedChunk& wanted, std::vector<std::byte>&, ChunkReceiver& receiver) {
    for (; wanted.number == 77; std::this_thread::yield()) receiver.context().throw_if_cancelled();
    return true;
  };
  const Monitor impatient([caller = std::this_thread::get_id()](const Progress& progress) {
    require(std::this_thread::get_id() == caller, "the monitor ran on another thread");
    if (progress.done > progress.total / 2) throw std::range_error("enough");
  });
  EXPECT_THROW(bring(source), std::range_error);
  EXPECT_EQ(litter_in(store), Names());
}

TEST_F(TransferThreads, ACatalogWithAWrongIdIsRefusedBeforeAnythingMoves) {
  Catalog forged = model->manifest().catalog();
  forged.id = Digest::parse(store.save("victim", model_of({1})).id).value();
  UnrulySource source(*model);
  EXPECT_THROW(Transfer(StoreDirectory(store.path())).receive(forged, source), CorruptError);
  EXPECT_TRUE(source.asked.empty());
  require_intact(store.load("victim", {.verify = true}));
}

}  // namespace
}  // namespace mstore::test
