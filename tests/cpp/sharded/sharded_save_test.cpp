// Whole saves, with a thread for each rank.

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <map>
#include <set>
#include <thread>

#include "remote/remote_support.hpp"
#include "sharded/save.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

using sharded::Holding;

class Switchboard {
 public:
  void post(std::uint32_t from, std::uint32_t to, std::span<const std::byte> bytes) {
    const std::lock_guard lock(mutex_);
    waiting_[{from, to}].emplace_back(text_of(bytes));
    changed_.notify_all();
  }
  /// False if the sender has left.
  bool collect(std::uint32_t from, std::uint32_t to, std::span<std::byte> out) {
    std::unique_lock lock(mutex_);
    std::deque<std::string>& queue = waiting_[{from, to}];
    changed_.wait(lock, [&] { return !queue.empty() || gone_.contains(from); });
    if (queue.empty()) return false;
    EXPECT_EQ(queue.front().size(), out.size());
    queue.front().copy(reinterpret_cast<char*>(out.data()), out.size());
    queue.pop_front();
    return true;
  }
  void leave(std::uint32_t rank) {
    const std::lock_guard lock(mutex_);
    gone_.insert(rank);
    changed_.notify_all();
  }
  bool is_quiet() const {
    return std::ranges::all_of(waiting_, [](const auto& line) { return line.second.empty(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::deque<std::string>> waiting_;
  std::set<std::uint32_t> gone_;
};

class ThreadLink final : public sharded::Link {
 public:
  ThreadLink(Switchboard& board, std::uint32_t own, std::uint32_t count, std::size_t lifetime)
      : Link(own, count), board_(board), lifetime_(lifetime) {}
  ~ThreadLink() override { board_.leave(rank); }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    if (lifetime_ == 0) {
      board_.leave(rank);
      throw Error("cut off");
    }
    --lifetime_;
    for (const Message& message : sends) board_.post(rank, message.peer, message.bytes);
    bool complete = true;
    for (const Message& message : receives) complete &= board_.collect(message.peer, rank, message.bytes);
    if (!complete) throw Error("a peer has gone");
  }

 private:
  Switchboard& board_;
  std::size_t lifetime_;
};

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
  };

  /// To `store`, or with `remote` to that.
  Results run(std::uint32_t ranks, const Holdings& holdings, const Remote* remote = nullptr) {
    Switchboard board;
    Results results;
    std::mutex mutex;
    const Environment environment = EnvironmentScope::innermost();
    std::vector<std::jthread> threads;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        const EnvironmentScope scope(environment);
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
      });
    }
    threads.clear();
    EXPECT_TRUE(board.is_quiet() || doomed_rank < ranks);
    return results;
  }

  /// Two small tensors, one by rows and one by columns.
  Results run_small(const Remote* remote = nullptr) {
    return run(
        3,
        [&](std::uint32_t rank) {
          return std::vector{shard_of("a", first, 30, 0, rank, 3), shard_of("b", second, 30, 1, rank, 3)};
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
  for (doomed_rank = 0; doomed_rank < 3; ++doomed_rank) {
    for (doomed_lifetime = 0;; ++doomed_lifetime) {
      fs::remove_all(store.path());
      const Results results = run_small();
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
