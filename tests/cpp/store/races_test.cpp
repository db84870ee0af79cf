// Processes, threads, forks and users that share one store.

#include <grp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <future>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "base/fork.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

using namespace std::chrono_literals;

/// What the workers have done, in memory that outlives a killed one.
struct Ledger {
  std::atomic<bool> stop;
  std::atomic<std::uint64_t> tickets;
  std::atomic<unsigned> saves;
  std::atomic<unsigned> collections;
  std::atomic<unsigned> reads;
  /// For each version of "log" that was acknowledged, the seed of its tensor.
  std::array<std::atomic<std::uint64_t>, 1 << 20> acknowledged;
};

/// A training job and its neighbours. Each role does one round, and throws if anything is amiss.
class Crowd : public Scratch {
 protected:
  Crowd() { store.save("train", model_of({1}), {}, {{"serving"}}); }
  ~Crowd() override { ::munmap(&ledger, sizeof ledger); }

  void save() const {
    const std::uint64_t ticket = 100 + ledger.tickets++;
    // Neighbouring checkpoints share chunks, so pruning leaves segments half dead for gc to repack.
    Dict checkpoint = model_of({1, ticket * 3, ticket * 3 + 1, ticket / 4 * 3 + 2});
    if (ticket % 32 == 0) checkpoint.set("2", noise(2, chunk + 5000));
    store.save("train", checkpoint, {},
               {.tags = ticket % 5 == 0 ? Names{"serving"} : Names{}, .direct = ticket % 7 < 3});
    if (ticket % 3 == 0) store.derive("train:serving", "tuned", {model_of({ticket * 3})});
    if (ticket % 4 == 0)
      ledger.acknowledged.at(store.save("log", model_of({ticket * 3})).number) = ticket * 3;
    ++ledger.saves;
  }

  void collect() const {
    for (const std::string& name : store.names()) {
      if (name != "log") store.prune(name, 1);
    }
    store.gc();
    ++ledger.collections;
  }

  void read() const {
    const unsigned round = ledger.reads++;
    const Value held = store.load("train:serving", {static_cast<Mode>(round % 3)});
    require_intact(store.load("train", {.verify = round % 2 == 0}));
    if (round % 16 == 0) require(store.verify().ok(), "verify saw damage that is not there");
    if (round % 16 == 8) require(store.usage().stored_bytes > 0, "usage saw an empty store");
    require_intact(held);
  }

  void work(unsigned role) const {
    while (!ledger.stop) role < 2 ? save() : role == 2 ? collect() : read();
  }

  bool enough_work(unsigned rounds) const {
    return ledger.saves >= 5 * rounds && ledger.collections >= rounds && ledger.reads >= 5 * rounds;
  }

  void expect_nothing_lost() const {
    const std::vector<Version> log = store.log("log");
    EXPECT_EQ(log.size(), log[0].number);
    for (std::uint64_t number = 1; number < ledger.acknowledged.size(); ++number) {
      if (const std::uint64_t seed = ledger.acknowledged[number]; seed != 0) {
        EXPECT_TRUE(same(store.load(cat("log:v", number)), model_of({seed}))) << number;
      }
    }
    store.gc();
    EXPECT_TRUE(store.verify().ok());
    EXPECT_EQ(litter_in(store), Names());
    RecordProperty("work", cat(ledger.saves.load(), " saves, ", ledger.collections.load(), " collections, ",
                               ledger.reads.load(), " reads"));
  }

  static constexpr unsigned roles = 5;
  Ledger& ledger = *static_cast<Ledger*>(
      ::mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

using Processes = Crowd;

TEST_F(Processes, RandomKillsLoseNoCommitAndDisturbNoReader) {
  std::vector<pid_t> workers;
  for (unsigned role = 0; role < roles; ++role) workers.push_back(spawn([&] { work(role); }));
  std::mt19937 random(1);
  unsigned kills = 0;
  for (; !HasFailure() && (kills < effort(100, 3000) || !enough_work(20)); ++kills) {
    // The longer pauses let a slow machine finish some work.
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (20'000 + kills / 10 * 500)));
    const auto role = static_cast<unsigned>(random() % 3);
    ::kill(workers[role], SIGKILL);
    EXPECT_EQ(wait_for(workers[role]), -SIGKILL) << "role " << role;
    workers[role] = spawn([&] { work(role); });
    // Keeps the count of reads rising even if both readers have failed.
    read();
  }
  ledger.stop = true;
  for (const pid_t worker : workers) EXPECT_EQ(wait_for(worker), 0);
  expect_nothing_lost();
  RecordProperty("kills", static_cast<int>(kills));
}

TEST_F(Processes, ManyMayCreateOneStoreAtOnce) {
  for (unsigned round = 0; round < effort(8, 200); ++round) {
    const Store fresh(directory / cat(round) / "deep" / "store");
    std::vector<pid_t> workers;
    for (std::uint64_t i = 0; i < 4; ++i)
      workers.push_back(spawn([&] { fresh.gc(), fresh.save("m", model_of({i})); }));
    for (const pid_t worker : workers) EXPECT_EQ(wait_for(worker), 0);
    EXPECT_EQ(fresh.log("m").size(), 4);
  }
}

class Threads : public Crowd {
 protected:
  static void together(unsigned count, const std::function<void(unsigned)>& job) {
    std::vector<std::future<void>> jobs;
    for (unsigned i = 0; i < count; ++i)
      jobs.push_back(std::async(std::launch::async, [&job, i] {
        const QuickDisk quick;
        job(i);
      }));
    for (std::future<void>& running : jobs) EXPECT_NO_THROW(running.get());
  }
};

TEST_F(Threads, SavePruneCollectAndReadAtOnce) {
  together(roles + 1, [&](unsigned role) {
    const std::shared_ptr<void> stop_the_others(nullptr, [&](void*) { ledger.stop = true; });
    if (role < roles) return work(role);
    while (!ledger.stop && !enough_work(effort(20, 500))) std::this_thread::sleep_for(10ms);
  });
  expect_nothing_lost();
}

TEST_F(Threads, ExpectLetsNoUpdateBeLost) {
  store.save("counter", Dict{{"n", 0}});
  together(4, [&](unsigned) {
    for (int done = 0; done < 10;) {
      const Model base = store.open("counter");
      try {
        store.save("counter", Dict{{"n", base.tree()["n"].as<std::int64_t>() + 1}}, {},
                   {{}, *base.version()});
        ++done;
      } catch (const ConflictError&) {
        // Another thread came first, so this one starts again from its result.
      }
    }
  });
  EXPECT_EQ(store.load("counter")["n"].as<std::int64_t>(), 40);
}

TEST_F(Threads, OneHandleGivesEveryThreadTheSameMemory) {
  store.save("m", Dict{{"a", chunks_of({1, 2, 1})}, {"b", chunks_of({1, 2, 1})}, {"c", noise(1, 10)}});
  for (const Mode mode : {Mode::readonly, Mode::private_, Mode::copy}) {
    const Model model = store.open("m", {mode});
    std::array<std::set<const std::byte*>, 4> addresses;
    together(4, [&](unsigned i) {
      if (i == 0) model.prefetch();
      if (i == 1) model.evict();
      if (i == 2) require(model.verify().ok(), "damage");
      for (const std::string& name : model.names()) addresses[i].insert(model[name].data());
    });
    EXPECT_EQ(addresses[0].size(), 3);
    for (const auto& seen : addresses) EXPECT_EQ(seen, addresses[0]);
  }
}

TEST_F(Threads, OneWriterTakesTensorsFromMany) {
  Writer writer = store.writer("m");
  together(4, [&](unsigned i) {
    for (unsigned seed = i; seed < 24; seed += 4) writer.add(cat(seed), noise(seed, 300'000));
  });
  const Model model = store.open(writer.commit(), {.verify = true});
  EXPECT_EQ(model.size(), 24);
  require_intact(model.tree());
}

TEST_F(Threads, ManyChunksAreIndexedBesideTheCommit) {
  std::vector<std::uint64_t> seeds(1100);
  std::iota(seeds.begin(), seeds.end(), 0);
  const Dict model = model_of(seeds, 300);
  together(2, [&](unsigned i) { store.save(cat("m", i), model); });
  EXPECT_EQ(store.save("again", model).bytes_added, 0);
}

TEST_F(Threads, SavesToOneFileLeaveOneOfThemWhole) {
  const fs::path path = directory / "model.mstore";
  together(4, [&](unsigned i) {
    for (int round = 0; round < 25; ++round) {
      save_file(model_of({i}), path);
      require_intact(load_file(path, {.verify = true}));
    }
  });
  EXPECT_EQ(files_in(directory), (std::vector{path, store.path()}));
}

class Forks : public Scratch {
 protected:
  bool another_process_can_collect() const {
    return wait_for(spawn([&] {
             const std::string refusal = message_of<ConflictError>([&] { store.gc({.wait = 20ms}); });
             ::_exit(mentions(refusal, "another writer") ? 2 : 0);
           })) == 0;
  }
};

TEST_F(Forks, AChildNeitherFreesTheLockNorTouchesTheSave) {
  std::optional<Writer> writer = store.writer("m");
  writer->add("1", noise(1, 100'000));
  EXPECT_TRUE(mentions(message_of<ConflictError>([&] { store.gc(); }), "this process has a writer open"));
  EXPECT_EQ(wait_for(spawn([&] {
              require(mentions(message_of<ConflictError>([&] { writer->commit(); }), "forked"),
                      "it committed");
              writer->abort();
              writer.reset();
              store.save("child", model_of({2}));
            })),
            0);
  EXPECT_FALSE(another_process_can_collect());
  require_intact(store.load(writer->commit(), {.verify = true}));
  EXPECT_EQ(store.names(), (Names{"child", "m"}));
  EXPECT_TRUE(another_process_can_collect());
}

TEST_F(Forks, AChildThatReturnsFromAHandlerIsEnded) {
  const Dict model = model_of({1, 2}, 9 * chunk);
  std::vector<int> statuses;
  const Monitor forking([&](const Progress&) {
    const pid_t child = ::fork();
    if (child != 0) return statuses.push_back(wait_for(child));
    if (statuses.size() % 2 == 1) throw std::runtime_error("unwinding is no safer");
  });
  store.save("m", model);
  EXPECT_GE(statuses.size(), 2);
  EXPECT_EQ(statuses, std::vector(statuses.size(), EXIT_FAILURE));
  EXPECT_EQ(store.log("m").size(), 1);
  EXPECT_TRUE(same(store.load("m"), model));
}

TEST_F(Forks, AChildDoesNotKeepTheLockOfAKilledParent) {
  std::array<int, 2> lifeline{};
  ASSERT_EQ(::pipe(lifeline.data()), 0);
  const pid_t parent = spawn([&] {
    const Monitor forker([&](const Progress&) {
      if (::fork() != 0) ::raise(SIGKILL);
      // The orphan lives until the test closes the pipe.
      ::close(lifeline[1]);
      char unused = 0;
      ::_exit(static_cast<int>(::read(lifeline[0], &unused, 1)));
    });
    store.save("m", model_of({1}));
  });
  EXPECT_EQ(wait_for(parent), -SIGKILL);
  EXPECT_EQ(litter_in(store).size(), 1);
  EXPECT_NO_THROW(store.gc({.wait = 10s}));
  EXPECT_EQ(litter_in(store), Names());
  for (const int end : lifeline) ::close(end);
}

TEST_F(Forks, AChildNeverInheritsAModelsMutexLocked) {
  ForkSafeMutex mutex;
  std::atomic<bool> held = false;
  const std::jthread holder([&] {
    const std::lock_guard lock(mutex);
    held = true;
    std::this_thread::sleep_for(50ms);
  });
  while (!held) std::this_thread::yield();
  EXPECT_EQ(wait_for(spawn([&] { ::alarm(60), mutex.lock(); })), 0);
}

TEST_F(Forks, AChildCanSaveWhateverAnotherThreadWasDoing) {
#ifdef __SANITIZE_ADDRESS__
  // AddressSanitizer's allocator stays locked in the child if a fork finds it so.
  constexpr bool meanwhile = false;
#else
  constexpr bool meanwhile = true;
#endif
  store.save("parent", model_of({1}));
  std::atomic<bool> stop = !meanwhile;
  std::future<void> saving = std::async(meanwhile ? std::launch::async : std::launch::deferred, [&] {
    const QuickDisk quick;
    for (std::uint64_t seed = 2; !stop; ++seed) store.save("parent", model_of({1, seed}));
  });
  for (std::uint64_t seed = 0; seed < effort(30, 500); ++seed) {
    EXPECT_EQ(wait_for(spawn([&] { ::alarm(60), store.save("parent", model_of({seed})); })), 0);
  }
  stop = true;
  saving.get();
  store.gc({.wait = 0s});
  EXPECT_TRUE(store.verify().ok());
}

/// A child's exit status when the system does not let it take on its part.
constexpr int not_permitted = 77;

class Users : public Scratch {
 protected:
  Users() { fs::permissions(directory, fs::perms(0755)); }

  static int as_user(uid_t user, mode_t mask, const std::function<void()>& work) {
    return wait_for(spawn([&] {
      if (::setgroups(1, &group) != 0 || ::setgid(user) != 0 || ::setuid(user) != 0) ::_exit(not_permitted);
      ::umask(mask);
      work();
    }));
  }

  /// The child's mounts are its own, and end with it.
  static int with_own_mounts(const std::function<void()>& work) {
    return wait_for(spawn([&] {
      const std::string user = cat("0 ", ::geteuid(), " 1");
      const std::string own_group = cat("0 ", ::getegid(), " 1");
      if (::unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) ::_exit(not_permitted);
      std::ofstream("/proc/self/setgroups") << "deny";
      std::ofstream("/proc/self/uid_map") << user;
      std::ofstream("/proc/self/gid_map") << own_group;
      work();
    }));
  }

  static void mount(const char* type, const fs::path& path, unsigned long flags,
                    const char* options = nullptr) {
    if (::mount(path.c_str(), path.c_str(), type, flags, options) != 0) ::_exit(not_permitted);
  }

  void require_readable_only(int write_error) const {
    for (const Mode mode : {Mode::readonly, Mode::private_, Mode::copy})
      require(same(store.load("m", {mode, true}), model_of({1})), "wrong bytes");
    require(store.verify().ok() && store.usage().stored_bytes == 1000, "wrong reports");
    const std::string refusal = message_of<SystemError>([&] { store.save("m", model_of({2})); });
    require(mentions(refusal, std::generic_category().message(write_error)), refusal);
  }

  static constexpr gid_t group = 61000;
};

TEST_F(Users, AStoreOnAReadOnlyMountLoads) {
  store.save("m", model_of({1}));
  const int status = with_own_mounts([&] {
    mount(nullptr, store.path(), MS_BIND);
    mount(nullptr, store.path(), MS_BIND | MS_REMOUNT | MS_RDONLY | MS_NOSUID | MS_NODEV);
    require_readable_only(EROFS);
  });
  if (status == not_permitted) GTEST_SKIP() << "this system allows no private mounts";
  EXPECT_EQ(status, 0);
}

TEST_F(Users, AFileSystemThatReallyFillsUpLosesNothing) {
  const int status = with_own_mounts([&] {
    mount("tmpfs", directory, 0, "size=8m");
    store.save("dead", model_of({9}, 100'000));
    store.remove("dead", true);
    store.save("m", model_of({1, 2, 3}, 1'000'000));
    store.save("m", model_of({1}, 1'000'000));
    store.prune("m", 1);
    require(mentions(message_of<SystemError>([&] { store.save("m", model_of({4}, 4 * chunk)); }), "No space"),
            "a save larger than the disk did not fail");
    require(files_in(store.path() / "tmp").empty(), "the failed save kept its space");

    std::ofstream(directory / "filler") << std::string(8 << 20, 'x');
    const GcReport report = store.gc();
    require(report.freed_bytes > 100'000 && report.dead_bytes == 2'000'000, "gc on the full disk");
    fs::remove(directory / "filler");
    require(store.gc().dead_bytes == 0 && store.verify().ok() && litter_in(store).empty(), "the next gc");
  });
  if (status == not_permitted) GTEST_SKIP() << "this system allows no private mounts";
  EXPECT_EQ(status, 0);
}

TEST_F(Users, AnotherUsersStoreLoads) {
  const mode_t mask = ::umask(022);
  store.save("m", model_of({1}));
  ::umask(mask);
  const int status = as_user(61001, 022, [&] { require_readable_only(EACCES); });
  if (status == not_permitted) GTEST_SKIP() << "only root can act as other users";
  EXPECT_EQ(status, 0);
}

TEST_F(Users, TwoOfOneGroupShareAStore) {
  fs::create_directory(store.path());
  if (::geteuid() != 0 || ::chown(store.path().c_str(), 0, group) != 0)
    GTEST_SKIP() << "only root can act as other users";
  fs::permissions(store.path(), fs::perms(02770));
  // Once the directories are there, a user who forgets the umask does no harm.
  const std::vector<std::pair<uid_t, mode_t>> turns = {
      {61001, 007}, {61002, 007}, {61001, 022}, {61002, 022}, {61001, 007}};
  for (std::uint64_t turn = 0; turn < turns.size(); ++turn) {
    const auto take_turn = [&] {
      const Version version = store.save("m", model_of({1, 10 + turn, 20 + turn}), {}, {{"latest"}});
      require(version.bytes_added == (turn == 0 ? 3000 : 2000), "the other user's chunk was not shared");
      store.save(cat("name", turn / 2), model_of({1}));
      store.prune("m", 1);
      require(store.gc().dead_bytes == 0 && store.verify().ok(), "gc left something");
    };
    EXPECT_EQ(as_user(turns[turn].first, turns[turn].second, take_turn), 0) << turn;
  }
}

TEST_F(Users, RootDoesNotShutAUserOutOfAPrivateStore) {
  fs::create_directory(store.path());
  if (::geteuid() != 0 || ::chown(store.path().c_str(), 61001, 61001) != 0)
    GTEST_SKIP() << "only root can act as other users";
  ASSERT_EQ(as_user(61001, 077, [&] { store.save("m", model_of({1})); }), 0);
  store.tag("m", "checked");
  EXPECT_EQ(fs::status(files_in(store.path() / "refs").at(0)).permissions(), fs::perms(0600));
  EXPECT_EQ(as_user(61001, 077, [&] { require_intact(store.load("m:checked")); }), 0);
}

}  // namespace
}  // namespace mstore::test
