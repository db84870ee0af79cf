// Whole saves, with a thread for each rank.

#include <cerrno>
#include <mutex>
#include <thread>

#include "remote/remote_support.hpp"
#include "sharded/orders.hpp"
#include "sharded/save.hpp"
#include "sharded/thread_link.hpp"
#include "support/simulated_disk.hpp"
#include "tensor/far_view.hpp"

namespace mstore::test {
namespace {

using sharded::Holding;

/// A rank's equal part of a matrix of bytes.
Holding shard_of(const std::string& name, const TensorView& bytes, std::int64_t columns, std::size_t axis,
                 std::uint32_t rank, std::uint32_t ranks) {
  const Dims whole{bytes.shape()[0] / columns, columns};
  Dims offsets{0, 0};
  Dims lengths = whole;
  offsets[axis] = whole[axis] * rank / ranks;
  lengths[axis] = whole[axis] * (rank + 1) / ranks - offsets[axis];
  return {{name},
          TensorView(bytes.buffer(), static_cast<std::uint64_t>(offsets[0] * columns + offsets[1]),
                     DType::uint8, lengths, {columns, 1}),
          Holding::Position{whole, offsets}};
}

TensorView as_matrix(const TensorView& bytes, std::int64_t columns) {
  return {bytes.buffer(), 0, DType::uint8, {bytes.shape()[0] / columns, columns}};
}

class ShardedSave : public WithRemote {
 protected:
  using Holdings = std::function<std::vector<Holding>(std::uint32_t rank)>;
  struct Results {
    std::vector<Version> versions;
    Names errors;
    Names warnings;
  };

  /// To `store`, or with `remote` to that.
  Results run(std::uint32_t ranks, const Holdings& holdings, const Remote* remote = nullptr) {
    Switchboard board(ranks);
    Results results;
    std::mutex mutex;
    const Environment environment = EnvironmentScope::innermost();
    std::vector<std::jthread> threads;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        const EnvironmentScope scope(environment);
        const Monitor listener(nullptr, [&](const std::string& warning) {
          const std::lock_guard lock(mutex);
          results.warnings.push_back(warning);
        });
        ThreadLink link(board, rank, ranks, rank == doomed_rank ? doomed_lifetime : SIZE_MAX);
        try {
          const auto target = remote != nullptr ? sharded::remote_target(RemoteAccess::client(*remote))
                                                : sharded::store_target(store.path());
          const Version version = sharded::save(link, *target, {"m", holdings(rank)});
          const std::lock_guard lock(mutex);
          results.versions.push_back(version);
        } catch (const Error& error) {
          const std::lock_guard lock(mutex);
          results.errors.emplace_back(error.what());
        }
        // Beside its pieces, each message has a last byte.
        EXPECT_LE(link.most_at_once, sharded::Orders::most_in_transit + ranks);
      });
    }
    threads.clear();
    return results;
  }

  /// Two small tensors, one by rows and one by columns.
  Results run_small(const Remote* remote = nullptr, std::uint32_t ranks = 3) {
    return run(
        ranks,
        [&](std::uint32_t rank) {
          return std::vector{shard_of("a", first, 30, 0, rank, ranks),
                             shard_of("b", second, 30, 1, rank, ranks)};
        },
        remote);
  }
  Value small_tree() const { return Dict{{"a", as_matrix(first, 30)}, {"b", as_matrix(second, 30)}}; }

  const TensorView first = dense_noise(1, 900);
  const TensorView second = dense_noise(2, 900);
  std::uint32_t doomed_rank = UINT32_MAX;
  std::size_t doomed_lifetime = 0;
};

TEST_F(ShardedSave, ManyRoundsGiveTheModelOfAPlainSave) {
  const TensorView rows = dense_noise(1, 7'000'000);
  const TensorView columns = dense_noise(2, 90'000'000);
  const Results results = run(2, [&](std::uint32_t rank) {
    return std::vector{shard_of("rows", rows, 1000, 0, rank, 2),
                       shard_of("columns", columns, 9000, 1, rank, 2)};
  });
  ASSERT_EQ(results.errors, Names());
  EXPECT_EQ(results.versions[0].bytes_added, 97'000'000U);
  const Version plain =
      store.save("plain", Dict{{"rows", as_matrix(rows, 1000)}, {"columns", as_matrix(columns, 9000)}});
  EXPECT_EQ(plain.id, results.versions[1].id);
  EXPECT_EQ(plain.bytes_added, 0U);
}

TEST_F(ShardedSave, RanksThatManyWritersWantAtOnceSendInBatches) {
  // Every tensor is in one piece, and only two ranks have each: 0 and 1 the first half, 2 and 3 the second.
  const EnvironmentScope whole_runs({.file_system = &quick_disk, .most_runs = 0});
  std::vector<TensorView> tensors;
  Dict tree;
  for (std::uint64_t seed = 1; seed <= 12; ++seed)
    tree.append(cat(seed), as_matrix(tensors.emplace_back(dense_noise(seed, 5 * chunk)), 1024));
  const Results results = run(12, [&](std::uint32_t rank) {
    std::vector<Holding> holdings;
    for (std::size_t i = rank / 2 * 6; rank < 4 && i < rank / 2 * 6 + 6; ++i)
      holdings.push_back(shard_of(cat(i + 1), tensors[i], 1024, 1, rank % 2, 2));
    return holdings;
  });
  ASSERT_EQ(results.errors, Names());
  EXPECT_EQ(results.versions[0].id, store.save("plain", tree).id);
}

TEST_F(ShardedSave, AnyNumberOfRanksKeepsOrderTiesAndDisputes) {
  const std::string id = store
                             .save("plain", Dict{{"a", as_matrix(first, 30)},
                                                 {"tied", as_matrix(first, 30)},
                                                 {"b", as_matrix(second, 30)},
                                                 {"step", 7},
                                                 {"last", "rank"}})
                             .id;
  for (std::uint32_t ranks = 1; ranks <= 9; ++ranks) {
    const Results results = run(ranks, [&](std::uint32_t rank) {
      std::vector holdings{shard_of("a", first, 30, 0, rank, ranks),
                           shard_of("tied", first, 30, 0, rank, ranks),
                           shard_of("b", second, 30, 1, rank, ranks)};
      holdings.push_back({{"step"}, rank == 7 ? 8 : 7, {}, rank != ranks / 2});
      if (rank == ranks - 1) holdings.push_back({{"last"}, "rank"});
      return holdings;
    });
    ASSERT_EQ(results.errors, Names());
    EXPECT_EQ(results.versions[0].id, id) << ranks;
    EXPECT_EQ(results.warnings.size(), ranks > 7 ? ranks : 0);
  }
}

TEST_F(ShardedSave, ATieHoldsWhereAnotherRankPutsItsSecondNameFirst) {
  const Results results = run(2, [&](std::uint32_t rank) {
    return rank == 0 ? std::vector<Holding>{{{"stage", "x"}, second}}
                     : std::vector<Holding>{{{"embedding"}, first}, {{"stage", "head"}, first}};
  });
  ASSERT_EQ(results.errors, Names());
  const Dict tree{{"stage", Dict{{"x", second}, {"head", first}}}, {"embedding", first}};
  EXPECT_EQ(results.versions[0].id, store.save("plain", tree).id);
}

/// Notes the offsets that are expected, and those that are read.
struct WatchedStorage final : FarStorage {
  using FarStorage::FarStorage;
  void expect(std::uint64_t offset, std::uint64_t /*length*/) const override { expected.push_back(offset); }
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    std::ranges::fill(out, std::byte{1});
    reads.push_back(offset);
  }

  mutable std::vector<std::uint64_t> expected;
  mutable std::vector<std::uint64_t> reads;
};

TEST_F(ShardedSave, ADeviceIsToldOfReadsInTheOrderThatTheyCome) {
  // Rank 1 stores its one whole chunk, and sends the few bytes that it has of the next.
  const std::int64_t held = chunk + 100;
  const auto device = std::make_shared<WatchedStorage>(held);
  const Results results = run(2, [&](std::uint32_t rank) {
    const TensorView shard =
        rank == 1 ? far_view(device, 0, DType::uint8, {held}, {1}) : dense_noise(1, 8 * chunk - held);
    return std::vector<Holding>{{{"w"}, shard, Holding::Position{{8 * chunk}, {rank == 1 ? 0 : held}}},
                                {{cat(rank)}, dense_noise(2 + rank, rank == 1 ? 8 * chunk : 1)}};
  });
  ASSERT_EQ(results.errors, Names());
  EXPECT_EQ(device->reads, (std::vector<std::uint64_t>{chunk, 0}));
  EXPECT_EQ(device->expected, device->reads);
}

TEST_F(ShardedSave, EveryRankLearnsWhatTwoFarFromTheCoordinatorDisagreeOn) {
  const Results results = run(8, [&](std::uint32_t rank) {
    return std::vector{shard_of("a", first, rank == 7 ? 10 : 30, 0, rank, 8)};
  });
  ASSERT_EQ(results.errors.size(), 8U);
  for (const std::string& error : results.errors)
    EXPECT_TRUE(mentions(error, "'a' is uint8[90, 10] on rank 7, and uint8[30, 30] on rank 6"));
}

TEST_F(ShardedSave, ARankOfAnotherReleaseIsRefused) {
  Switchboard board(2);
  const std::jthread other([&] {
    ThreadLink link(board, 1, 2);
    sharded::WireWriter heading;
    heading.put_text("9.9");
    sharded::Party(link).reduce(nullptr, [&] { return heading.take(); });
  });
  ThreadLink link(board, 0, 2);
  const auto save = [&] { sharded::save(link, *sharded::store_target(store.path()), {"m"}); };
  EXPECT_TRUE(mentions(message_of<ArgumentError>(save), "rank 1 runs mstore '9.9'"));
}

TEST_F(ShardedSave, TheBudgetOfRunsHasNothingStoredTwice) {
  const EnvironmentScope few_runs({.file_system = &quick_disk, .most_runs = 4});
  const std::vector tensors{dense_noise(1, 4 * chunk), dense_noise(2, 4 * chunk), dense_noise(3, 4 * chunk)};
  const Results results = run(4, [&](std::uint32_t rank) {
    std::vector<Holding> holdings;
    for (const TensorView& tensor : tensors)
      holdings.push_back(shard_of(cat(holdings.size()), tensor, 1024, 0, rank, 4));
    return holdings;
  });
  ASSERT_EQ(results.errors, Names());
  EXPECT_EQ(results.versions[0].bytes_added, 12U * chunk);
  EXPECT_EQ(litter_in(store), Names());
  EXPECT_TRUE(store.verify().ok());
}

TEST_F(ShardedSave, TheBudgetOfSegmentsHasNothingStoredTwice) {
  // With half of the model frozen, a version needs the segments of two saves.
  for (const std::uint64_t step : {1, 2, 3}) {
    const Results results = run(110, [&](std::uint32_t rank) {
      return std::vector<Holding>{{{"frozen", cat(rank)}, noise(1 + rank, 100)},
                                  {{"trained", cat(rank)}, noise(1000 * step + rank, 100)}};
    });
    ASSERT_EQ(results.errors, Names());
    EXPECT_EQ(results.versions[0].bytes_added, step == 1 ? 22'000U : 11'000U);
  }
  EXPECT_TRUE(store.verify().ok());
}

TEST_F(ShardedSave, ShardsMustMakeUpTheWholeExactly) {
  const auto error_with = [&](const Dims& second_offsets, const Dims& second_lengths) {
    const Results results = run(2, [&](std::uint32_t rank) {
      return std::vector<Holding>{{{"w"},
                                   TensorView::zeros(DType::float32, rank == 0 ? Dims{2, 4} : second_lengths),
                                   Holding::Position{{4, 4}, rank == 0 ? Dims{0, 0} : second_offsets}}};
    });
    EXPECT_EQ(results.errors.size(), 2U);
    return join(results.errors, "\n");
  };
  EXPECT_TRUE(mentions(error_with({2, 0}, {1, 4}), "have 48 bytes, and the whole has 64"));
  EXPECT_TRUE(mentions(error_with({0, 0}, {2, 4}), "have 32 bytes, and the whole has 64"));
  EXPECT_TRUE(mentions(error_with({1, 0}, {2, 4}), "overlap, and leave a gap"));
  EXPECT_TRUE(mentions(error_with({0, 2}, {4, 2}), "overlap, and leave a gap"));
  EXPECT_TRUE(mentions(error_with({3, 0}, {2, 4}), "lies outside it"));
  EXPECT_FALSE(fs::exists(store.path()));
}

TEST_F(ShardedSave, ARankThatIsCutOffAtAnyStepLeavesNoneWaiting) {
  // Of four, rank 2 passes on what rank 3 says and hears.
  for (doomed_rank = 0; doomed_rank < 4; ++doomed_rank) {
    for (doomed_lifetime = 0;; ++doomed_lifetime) {
      fs::remove_all(store.path());
      const Results results = run_small(nullptr, 4);
      if (results.errors.empty()) break;
      // Past its report, a rank is no longer needed.
      EXPECT_TRUE(store.names().empty() ? results.versions.empty() : same(store.load("m"), small_tree()));
      store.gc();
      EXPECT_EQ(litter_in(store), Names());
    }
    EXPECT_GE(doomed_lifetime, 9U);
  }
}

TEST_F(ShardedSave, EveryWriteMayFail) {
  store.save("other", model_of({1}));
  for (int failing = 0, calls = 1; failing < calls; ++failing) {
    SimulatedDisk disk(store.path());
    calls = 0;
    disk.decide = [&](const Call&) { return calls++ == failing ? EIO : 0; };
    const Results results = run_small();
    disk.decide = nullptr;
    ASSERT_TRUE(results.errors.empty() || results.versions.empty());
    for (const std::string& error : results.errors) EXPECT_TRUE(mentions(error, "Input/output error"));
    if (store.names().size() == 2) {
      EXPECT_TRUE(same(store.load("m"), small_tree()));
      store.remove("m", true);
    }
    store.gc();
    ASSERT_EQ(litter_in(store), Names());
  }
}

TEST_F(ShardedSave, APowerCutLeavesTheWholeVersionOrNone) {
  store.save("other", model_of({1}));
  std::vector<Image> after;
  {
    const SimulatedDisk disk(store.path());
    ASSERT_EQ(run_small().errors, Names());
    after = disk.after_power_cut();
  }
  for (const Image& image : after) {
    write_image(image, store.path());
    EXPECT_TRUE(same(store.load("m", {.verify = true}), small_tree()));
  }
}

TEST_F(ShardedSave, GcMayComeBeforeAnyRequestToARemote) {
  const std::string id = store.save("m", small_tree()).id;
  for (int moment = 0, requests = 1; moment < requests; ++moment) {
    publish("old", Dict{{"a", first}});
    requests = 0;
    meddler->decide = [&](const Request&) {
      if (requests++ != moment) return Fault::none;
      bucket.remove("old", true);
      collect();
      return Fault::none;
    };
    const Results results = run_small(&meddled);
    ASSERT_EQ(results.errors, Names()) << moment;
    EXPECT_EQ(results.versions[0].id, id);
    EXPECT_TRUE(same(pulled("m"), small_tree()));
    bucket.remove("m", true);
    collect();
  }
}

TEST_F(ShardedSave, EveryRequestToARemoteMayFail) {
  publish("other", model_of({1}));
  for (const Fault fault : {Fault::error, Fault::lost_answer}) {
    for (int failing = 0, requests = 1; failing < requests; ++failing) {
      requests = 0;
      meddler->decide = [&](const Request&) { return requests++ == failing ? fault : Fault::none; };
      const Results results = run_small(&meddled);
      ASSERT_TRUE(results.errors.empty() || results.versions.empty());
      ASSERT_EQ(bucket.names().size(), results.errors.empty() ? 2U : 1U) << failing;
      if (results.errors.empty()) {
        EXPECT_TRUE(same(pulled("m"), small_tree()));
        EXPECT_EQ(bucket.remove("m", true).size(), 1U);
      }
      collect();
      EXPECT_EQ(objects("packs").size(), 1U);
    }
  }
}

TEST_F(ShardedSave, ChunksThatAreMadeToLookAlikeNeverReachARemote) {
  const Results results = run(
      2, [&](std::uint32_t rank) { return std::vector<Holding>{{{cat(rank)}, look_alike(rank == 1)}}; },
      &bucket);
  ASSERT_EQ(results.errors.size(), 2U);
  EXPECT_TRUE(mentions(results.errors[0], "two different chunks have the hash"));
  EXPECT_EQ(bucket.names(), Names());
}

}  // namespace
}  // namespace mstore::test
