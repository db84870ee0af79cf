// Who waits for whom: a dry run, a stopped gc and a busy index hold nobody up, and a long wait is explained.

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "store/locks.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

using namespace std::chrono_literals;

/// A child process that has done `work` up to its call of `ready`, and is killed when this goes.
class Neighbour {
 public:
  explicit Neighbour(const std::function<void(const std::function<void()>& ready)>& work) {
    std::array<int, 2> ends{};
    require(::pipe(ends.data()) == 0, "cannot make a pipe");
    pid = spawn([&] { work([&] { require(::write(ends[1], "", 1) == 1, "cannot write"); }); });
    ::close(ends[1]);
    char unused = 0;
    require(::read(ends[0], &unused, 1) == 1, "the neighbour failed");
    ::close(ends[0]);
  }
  Neighbour(const Neighbour&) = delete;
  Neighbour& operator=(const Neighbour&) = delete;
  ~Neighbour() {
    ::kill(pid, SIGKILL);
    wait_for(pid);
  }

  pid_t pid;
};

class Waiting : public Scratch {
 protected:
  Waiting() { store.save("m", model_of({1})); }

  Neighbour long_writer() const {
    return Neighbour([&](const auto& ready) {
      Writer writer = store.writer("long");
      writer.add("2", noise(2, 2 * chunk));
      ready(), ::pause();
    });
  }

  /// It holds the gate, and has tended it, by the time that it is ready.
  Neighbour waiting_gc(bool stopping) const {
    return Neighbour([&](const auto& ready) {
      const Monitor once([&, told = false](const Progress&) mutable {
        if (std::exchange(told, true)) return;
        ready();
        if (stopping) ::raise(SIGSTOP);
      });
      store.gc({.wait = 1h});
    });
  }

  Neighbour index_user(const char* statements) const {
    return Neighbour([&](const auto& ready) {
      sqlite3* database = nullptr;
      sqlite3_open((store.path() / "index.db").c_str(), &database);
      require(sqlite3_exec(database, statements, nullptr, nullptr, nullptr) == SQLITE_OK, statements);
      ready(), ::pause();
    });
  }

  /// Whether `work` polls a lock more than `polls` times, at which it is stopped. A poll lasts 2 ms or more.
  static bool waits_beyond(int polls, const std::function<void()>& work) {
    const Monitor counter([&](const Progress& progress) {
      if (progress.activity.starts_with("waiting") && polls-- == 0) throw std::range_error("waited");
    });
    return message_of<std::range_error>(work) == "waited";
  }
};

TEST_F(Waiting, ADryRunWaitsForNobodyAndTakesNoLock) {
  const Neighbour writer = long_writer();
  EXPECT_FALSE(waits_beyond(0, [&] { EXPECT_EQ(store.gc({.dry_run = true}).freed_bytes, 0); }));
  int changes = 0;
  const Monitor meanwhile([&](const Progress&) {
    changes +=
        wait_for(spawn([&] { ::_exit(waits_beyond(0, [&] { store.tag("m", "live"); }) ? 1 : 0); })) == 0;
  });
  store.gc({.dry_run = true});
  EXPECT_GT(changes, 0);
}

TEST_F(Waiting, AWaitingGcGoesFirstUnlessItHasBeenStopped) {
  const Neighbour writer = long_writer();
  {
    const Neighbour gc = waiting_gc(false);
    EXPECT_TRUE(waits_beyond(20, [&] { store.tag("m", "live"); }));
  }
  const Neighbour gc = waiting_gc(true);
  EXPECT_FALSE(waits_beyond(1000, [&] { store.tag("m", "live"); }));
  EXPECT_FALSE(waits_beyond(0, [&] { store.save("m", model_of({3})); }));
}

TEST_F(Waiting, AGcThatDoesNotTendTheGateAsInRelease1IsWaitedFor) {
  const Neighbour old_gc([&](const auto& ready) {
    os::FileLock gate(store.path() / "locks" / "gate");
    fs::last_write_time(gate.path(), fs::file_time_type::clock::now() - 1h);
    require(gate.try_acquire(os::FileLock::Kind::exclusive), "the gate is taken");
    ready(), ::pause();
  });
  EXPECT_TRUE(waits_beyond(20, [&] { store.tag("m", "live"); }));
}

TEST_F(Waiting, AStoppedWaitingGcDoesNotHoldUpAnotherGc) {
  const Neighbour gc = [&] {
    const Neighbour writer = long_writer();
    return waiting_gc(true);
  }();
  EXPECT_GT(store.gc({.wait = 1min}).freed_bytes, chunk);
}

TEST_F(Waiting, ALongWaitSaysForWhatAndForWhichProcess) {
  const Neighbour holder([&](const auto& ready) {
    ChangeLock lock{StoreDirectory(store.path())};
    const NameLock name(lock, "m");
    ready(), ::pause();
  });
  const fs::path log = directory / "log";
  ASSERT_EQ(wait_for(spawn([&] {
              ::dup2(::creat(log.c_str(), 0600), STDERR_FILENO);
              const Monitor until_told([&](const Progress&) {
                if (fs::file_size(log) > 0) ::_exit(0);
              });
              ::alarm(60), store.tag("m", "live");
            })),
            0);
  EXPECT_TRUE(mentions(read_file(log), "mstore: waiting for another change to 'm'"));
  EXPECT_TRUE(mentions(read_file(log), cat("by process ", holder.pid, "\n")));
}

TEST_F(Waiting, ALockedIndexIsReadRegardlessAndCatchesUpLater) {
  std::uint64_t seed = 10;
  for (const char* statements : {"BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN; SELECT * FROM chunks"}) {
    {
      const Neighbour user = index_user(statements);
      EXPECT_EQ(store.save("m", model_of({1, ++seed})).bytes_added, 1000) << statements;
      EXPECT_EQ(store.save("m", model_of({seed, 1})).bytes_added, 0) << statements;
    }
    EXPECT_EQ(store.save("m", model_of({seed})).bytes_added, 0) << statements;
  }
}

TEST_F(Waiting, AStoreWithAnOddPathHasItsIndex) {
  const Store odd(directory / "50%25 of a?b#c");
  odd.save("m", model_of({1}));
  EXPECT_GT(fs::file_size(odd.path() / "index.db"), 0);
  EXPECT_EQ(files_in(directory).size(), 2);
}

TEST_F(Waiting, OneBusyIndexStallsNeitherForkNorAnotherStore) {
  const Neighbour user = index_user("BEGIN EXCLUSIVE");
  const Store other(directory / "other");
  // A save looks in the index once it has read the tensor, and makes its segment when it has given up. The
  // count is odd in between.
  std::atomic<unsigned> phase = 0;
  class Watcher final : public QuickDisk, public ByteReader {
   public:
    explicit Watcher(std::atomic<unsigned>& count) : phase_(count) {}
    void read(std::uint64_t, std::span<std::byte> out) const override {
      std::ranges::fill(out, std::byte{1});
      phase_ |= 1;
    }
    os::File create(const std::string& path) override {
      phase_ += phase_ % 2;
      return FileSystem::create(path);
    }

   private:
    std::atomic<unsigned>& phase_;
  };
  std::atomic<bool> passed = false;
  std::future<void> saving = std::async(std::launch::async, [&] {
    const auto watcher = std::make_shared<Watcher>(phase);
    for (int round = 0; round < 50 && !passed; ++round)
      store.save("m", TensorView::deferred(DType::uint8, {9 + round}, watcher));
  });
  for (std::uint64_t seed = 0; saving.wait_for(20ms) != std::future_status::ready; ++seed) {
    const unsigned before = phase;
    if (before % 2 == 0 || passed) continue;
    wait_for(spawn([] {}));
    other.save("m", model_of({seed}));
    passed = phase == before;
  }
  saving.get();
  EXPECT_TRUE(passed);
}

}  // namespace
}  // namespace mstore::test
