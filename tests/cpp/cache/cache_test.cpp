#include "mstore/cache.hpp"

#include <cerrno>
#include <csignal>
#include <numeric>

#include "cache/served.hpp"
#include "os/file_lock.hpp"

namespace mstore::test {
namespace {

/// Calls `before` ahead of every change to a file.
class HookedDisk : public QuickDisk {
 public:
  explicit HookedDisk(std::function<void()> before, std::uint64_t segment_size = 1 << 20)
      : QuickDisk(segment_size), before_(std::move(before)) {}

  os::File create(const std::string& path) override { return before_(), QuickDisk::create(path); }
  std::size_t write(const os::File& file, std::uint64_t offset, std::span<const iovec> pieces) override {
    return before_(), QuickDisk::write(file, offset, pieces);
  }
  void rename(const std::string& from, const std::string& to) override {
    before_(), QuickDisk::rename(from, to);
  }
  void remove(const std::string& path) override { before_(), QuickDisk::remove(path); }
  bool make_directory(const std::string& path) override { return before_(), QuickDisk::make_directory(path); }

 private:
  std::function<void()> before_;
};

class Caching : public Served {
 protected:
  Cache capped(std::uint64_t bytes) const { return Cache(served, host, {.max_bytes = bytes}); }
  const Cache cache{served, host};
  const Cache offline{served, host, {.offline = true}};

  /// The names of its tensors, which are checked.
  static std::string contents(const Cache& from, const Ref& ref, const OpenOptions& options = {}) {
    const Model model = from.open(ref, options);
    require_intact(model.tree());
    return join(model.names(), " ");
  }
  Names cached() const {
    Names refs;
    for (const std::string& name : Store(host).names()) {
      for (const Version& version : Store(host).log(name)) refs.push_back(version.ref());
    }
    return refs;
  }
  std::uint64_t stored() const { return Store(host).usage().stored_bytes; }
};

TEST_F(Caching, RacingProcessesMakeOneDownload) {
  publish("m", {1, 2, 3}, 300'000);
  std::vector<pid_t> workers(8);
  for (pid_t& worker : workers)
    worker = spawn([&] { require(contents(cache, "m:live") == "1 2 3", "other tensors"); });
  for (const pid_t worker : workers) EXPECT_EQ(wait_for(worker), 0);
  EXPECT_EQ(line->traffic.pack_bytes, 900'000U);
}

TEST_F(Caching, RivalsForRoomNeverHarmEachOther) {
  for (const std::uint64_t seed : {0, 1, 2}) publish(cat("m", seed), {seed + 1, 9});
  std::vector<pid_t> workers;
  for (unsigned worker = 0; worker < 4; ++worker) {
    workers.push_back(spawn([&] {
      for (unsigned i = worker; i < worker + effort(6, 300); ++i)
        require(contents(capped(2000), cat("m", i % 3)) == cat(i % 3 + 1, " 9"), "other tensors");
    }));
  }
  for (const pid_t worker : workers) EXPECT_EQ(wait_for(worker), 0);
  EXPECT_EQ(stored(), 2000U);
}

TEST_F(Caching, APinnedRefNeedsNoRequestAndATagNeedsOne) {
  const Version version = publish("m", {1});
  EXPECT_EQ(cache.resolve("m:live").id, version.id);
  EXPECT_EQ(line->traffic.pack_bytes, 0U);
  EXPECT_EQ(cache.open("m:live").version()->tags, Names{"live"});
  for (const Ref& ref :
       {Ref(version), Ref("m:v1"), Ref("m@" + version.id.substr(0, 8)), Ref("m@" + store.seal("m"))})
    EXPECT_EQ(requests_of([&] { cache.metadata(cache.resolve(ref)), contents(cache, ref); }), 0U)
        << ref.text();
  EXPECT_EQ(requests_of([&] { cache.open("m:live"); }), 1U);
  EXPECT_THROW(cache.open("m@sha256:" + std::string(64, '0')), NotFoundError);
}

TEST_F(Caching, AHitTakesNoLockAndWritesNothing) {
  publish("m", {1});
  cache.open("m:live");
  fs::copy(directory / "remote", directory / "mirror", fs::copy_options::recursive);
  {
    os::FileLock lock(host / ".filling");
    ASSERT_TRUE(lock.try_acquire(os::FileLock::Kind::exclusive));
    const Monitor impatient(
        [](const Progress& now) { require(!now.activity.starts_with("waiting for"), "it waits"); });
    EXPECT_EQ(contents(cache, "m:live"), "1");
  }
  const HookedDisk read_only([&] { throw SystemError(EROFS, "write", host); });
  for (const char* ref : {"m", "m:live", "m:v1"}) EXPECT_EQ(contents(cache, ref), "1");
  EXPECT_EQ(contents(Cache(directory / "mirror", host), "m:v1"), "1");
  EXPECT_EQ(warnings, Names());
}

TEST_F(Caching, AnOutageGivesTheLastKnownVersion) {
  publish("m", {1});
  cache.open(cache.resolve("m:live"));
  publish("m", {2});
  // The new version is seen and never comes.
  for (const char* down : {"packs/", ""}) {
    line->down = down;
    EXPECT_EQ(contents(cache, "m:live"), "1");
  }
  EXPECT_EQ(cache.resolve("m:live").number, 1U);
  ASSERT_EQ(warnings.size(), 3U);
  EXPECT_TRUE(mentions(warnings[0], "using 'm:v1', the last known version of 'm:live'"));
  EXPECT_THROW(cache.open("m:other"), RemoteError);
  EXPECT_THROW(cache.open("m:v2"), RemoteError);

  line->down.reset();
  EXPECT_EQ(contents(cache, "m:live"), "2");
  origin.tag("m:v1", "live");
  EXPECT_EQ(contents(cache, "m:live"), "1");
  fs::rename(directory / "remote", directory / "unmounted");
  EXPECT_EQ(contents(cache, "m:live"), "1");
  EXPECT_EQ(warnings.size(), 4U);
}

TEST_F(Caching, AStaleRootTakesNoTagBack) {
  publish("m", {1});
  cache.open("m:live");
  const std::string stale = read_file(directory / "remote" / "root");
  publish("m", {2});
  cache.open("m:live");
  fs::remove(directory / "remote" / "root");
  write_file(directory / "remote" / "root", stale);
  EXPECT_EQ(contents(Cache(directory / "remote", host), "m:live"), "2");
  EXPECT_TRUE(mentions(warnings.at(0), "has gone back"));
}

TEST_F(Caching, AWatchedVersionCountsAsUsed) {
  for (const std::uint64_t seed : {1, 2, 3}) publish(cat("m", seed), {seed});
  Watch watch = capped(2000).watch("m1:v1");
  watch.next();
  capped(2000).open("m2");
  EXPECT_EQ(requests_of([&] { watch.poll(); }), 0U);
  capped(2000).open("m3");
  EXPECT_EQ(cached(), (Names{"m1:v1", "m3:v1"}));
}

TEST_F(Caching, ARefThatIsGoneStaysGone) {
  publish("m", {1});
  cache.open("m:live");
  origin.remove("m", true);
  for (const char* ref : {"m", "m:live"}) {
    line->down.reset();
    EXPECT_THROW(cache.open(ref), NotFoundError);
    line->down = "";
    EXPECT_THROW(cache.open(ref), RemoteError);
    EXPECT_THROW(offline.open(ref), NotFoundError);
  }
}

TEST_F(Caching, OfflineNeverAsks) {
  publish("m", {1});
  cache.open("m:live");
  publish("m", {2});
  line->traffic.requests = 0;
  for (const char* ref : {"m", "m:live", "m:v1"}) EXPECT_EQ(contents(offline, ref), "1");
  EXPECT_EQ(offline.watch("m:live").next().number, 1U);
  EXPECT_TRUE(mentions(message_of<NotFoundError>([&] { offline.open("m:v2"); }),
                       "is offline and does not hold 'm:v2'"));
  rot(Store(host), "m", "1");
  EXPECT_THROW(offline.open("m", {.verify = true}), CorruptError);
  EXPECT_EQ(line->traffic.requests, 0U);
  EXPECT_EQ(warnings, Names());
}

TEST_F(Caching, TheLeastRecentlyUsedGoesBeforeTheFetchAndItsReaderStays) {
  for (const std::uint64_t seed : {1, 2, 3}) publish(cat("m", seed), {seed, 9});
  const Cache small = capped(3000);
  small.open("m1");
  const Model reader = small.open("m2");
  small.open("m1:v1");
  line->before_read = [&](const std::string& key) {
    if (key.starts_with("packs/")) {
      EXPECT_EQ(stored(), 2000U);
    }
  };
  small.open("m3");
  EXPECT_EQ(cached(), (Names{"m1:v1", "m3:v1"}));
  EXPECT_EQ(line->traffic.pack_bytes, 4000U);
  require_intact(reader.tree());
}

TEST_F(Caching, ThePreviousVersionGoesLast) {
  publish("m", {1, 2});
  publish("other", {3});
  for (const char* ref : {"m", "other"}) capped(3000).open(ref);
  publish("m", {1, 4});
  capped(3000).open("m");
  EXPECT_EQ(cached(), (Names{"m:v2", "m:v1"}));
}

TEST_F(Caching, DeadBytesCountAndCostNoDownload) {
  std::vector<std::uint64_t> seeds(10);
  std::iota(seeds.begin(), seeds.end(), 1);
  for (std::uint64_t step = 0; step < 6; ++step) {
    seeds[step] += 100;
    publish("m", seeds);
    require_intact(capped(11'000).load("m:live"));
    EXPECT_LE(stored(), 11'000U);
  }
  EXPECT_EQ(line->traffic.pack_bytes, 15'000U);
}

TEST_F(Caching, AModelPastTheCapIsRefusedBeforeAnyEviction) {
  publish("m", {1});
  capped(2999).open("m");
  publish("m", {2, 3, 4});
  EXPECT_TRUE(mentions(message_of<UnsupportedError>([&] { capped(2999).open("m"); }),
                       "'m:v2' takes 3000 bytes, which is larger than the cap of 2999"));
  EXPECT_EQ(cached(), Names{"m:v1"});
  EXPECT_EQ(contents(capped(3000), "m"), "2 3 4");
}

TEST_F(Caching, ARetryKeepsWhatHadComeThoughTheCacheIsFull) {
  publish("old", {9}, chunk);
  // A pack for each tensor.
  publish("m", {1}, chunk);
  publish("m", {1, 2}, chunk);
  publish("m", {1, 2, 3}, chunk);
  const Cache small = capped(3 * chunk);
  small.open("old");
  ::setenv("MSTORE_CONNECTIONS", "1", 1);
  line->traffic.pack_bytes = 0;
  // Each attempt brings one more chunk.
  std::uint64_t allowed = 0;
  line->before_read = [&](const std::string& key) {
    if (key.starts_with("packs/") && line->traffic.pack_bytes >= allowed)
      throw RemoteError("the line is down");
  };
  for (allowed = chunk; allowed < 3 * chunk; allowed += chunk) EXPECT_THROW(small.open("m"), RemoteError);
  ::unsetenv("MSTORE_CONNECTIONS");
  EXPECT_EQ(contents(small, "m"), "1 2 3");
  EXPECT_EQ(line->traffic.pack_bytes, 3U * chunk);
  EXPECT_EQ(stored(), 3U * chunk);
}

TEST_F(Caching, SurvivesAKillAtEveryChange) {
  publish("a", {1, 2, 3});
  publish("b", {1, 2, 4});
  const Cache small = capped(3000);
  int status = -SIGKILL;
  int steps = 0;
  for (; status == -SIGKILL; ++steps) {
    fs::remove_all(host);
    status = wait_for(spawn([&] {
      std::atomic<int> left = steps;
      const HookedDisk disk([&] {
        if (left-- == 0) ::raise(SIGKILL);
      });
      for (const char* ref : {"a", "b:live"}) small.open(ref);
    }));
    ASSERT_EQ(contents(small, "b:live"), "1 2 4") << steps;
    ASSERT_EQ(contents(small, "a"), "1 2 3") << steps;
    ASSERT_EQ(stored(), 3000U) << steps;
    ASSERT_EQ(litter_in(Store(host)), Names()) << steps;
  }
  EXPECT_EQ(status, 0);
  EXPECT_GT(steps, 30);
  EXPECT_EQ(warnings, Names());
}

TEST_F(Caching, SurvivesAWipeAtEveryChange) {
  publish("m", {1, 2});
  std::atomic<int> changes = 0;
  {
    const HookedDisk counting([&] { ++changes; });
    cache.open("m:live");
  }
  // All at once, since each wipe costs a pause.
  std::vector<pid_t> workers;
  for (int step = 0; step < changes; ++step) {
    workers.push_back(spawn([&] {
      const Cache own(served, directory / cat("host", step));
      std::atomic<int> left = step;
      const HookedDisk disk([&] {
        if (left-- == 0) fs::remove_all(own.path());
      });
      require(contents(own, "m:live") == "1 2", "other tensors");
    }));
  }
  for (const pid_t worker : workers) EXPECT_EQ(wait_for(worker), 0);
}

TEST_F(Caching, DamageToAnyFileIsHealed) {
  publish("a", {1, 2});
  publish("b", {3, 4});
  const Cache small = capped(2000);
  small.open("a:live");
  fs::rename(host, directory / "sound");
  const std::vector<std::function<void(const fs::path&)>> harms = {
      [](const fs::path& path) { fs::remove_all(path); },
      [](const fs::path& path) { fs::resize_file(path, fs::file_size(path) / 2); },
      [](const fs::path& path) { flip_byte(path, fs::file_size(path) / 2); },
  };
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory / "sound")) {
    const fs::path path = host / entry.path().lexically_relative(directory / "sound");
    // Without it, this is an ordinary store.
    if (path == host / ".remote") continue;
    const std::size_t kinds = entry.is_regular_file() && entry.file_size() > 0 ? harms.size() : 1;
    for (std::size_t i = 0; i < 2 * kinds; ++i) {
      SCOPED_TRACE(cat(path.string(), " ", i));
      fs::remove_all(host);
      fs::copy(directory / "sound", host, fs::copy_options::recursive);
      harms[i / 2](path);
      // The damaged model is either wanted or evicted.
      EXPECT_NO_THROW(contents(small, i % 2 == 0 ? "a:v1" : "b", {.verify = true}));
      EXPECT_LE(stored(), 2000U);
    }
  }
  EXPECT_EQ(warnings, Names());
}

TEST_F(Caching, ARottenChunkIsFetchedAlone) {
  publish("m", {1, 2});
  cache.open("m");
  rot(Store(host), "m", "2");
  require_intact(cache.load("m:v1", {.verify = true}, {"2"}));
  EXPECT_EQ(line->traffic.pack_bytes, 3000U);
}

TEST_F(Caching, AnOrdinaryStoreOrAStrangeFolderIsLeftAlone) {
  publish("m", {1});
  const std::vector<fs::path> before = files_in(store.path());
  EXPECT_TRUE(mentions(
      message_of<ArgumentError>([&] { Cache(served, store.path(), {.max_bytes = 1000}).open("m:v1"); }),
      "is a store and not a cache"));
  EXPECT_EQ(files_in(store.path()), before);
  EXPECT_THROW(Cache(served, directory).open("m"), FormatError);
  EXPECT_FALSE(fs::exists(directory / ".remote"));
}

TEST_F(Caching, ItServesOneRemoteAndItsMirrors) {
  publish("m", {1});
  publish("n", {2});
  for (const char* ref : {"m", "n"}) cache.open(ref);
  fs::copy(directory / "remote", directory / "mirror", fs::copy_options::recursive);
  fs::remove_all(directory / "mirror" / "packs");
  EXPECT_EQ(contents(Cache(directory / "mirror", host), "m:v1"), "1");

  const Store stranger(directory / "stranger");
  stranger.save("m", model_of({3}));
  stranger.save("n", model_of({4}));
  stranger.push(directory / "other", {"m", "n"});
  EXPECT_TRUE(mentions(message_of<ArgumentError>([&] { Cache(directory / "other", host).open("m:v1"); }),
                       "is another remote"));
  EXPECT_THROW(Cache(directory / "other", host, {.offline = true}).open("m:v1"), NotFoundError);
  EXPECT_EQ(contents(offline, "m:v1"), "1");

  fs::remove_all(directory / "remote");
  fs::rename(directory / "other", directory / "remote");
  EXPECT_THROW(cache.open("m:live"), NotFoundError);
  EXPECT_EQ(contents(cache, "n:v1"), "4");
  EXPECT_EQ(contents(cache, "m"), "3");
  EXPECT_THROW(Cache(directory / "mirror", host).open("m:v1"), ArgumentError);
}

TEST_F(Caching, ANumberThatARestoredRemoteGivesOutAgainIsReplaced) {
  publish("m", {1});
  fs::copy(directory / "remote", directory / "backup", fs::copy_options::recursive);
  publish("m", {2});
  cache.open("m");
  fs::remove_all(directory / "remote");
  fs::rename(directory / "backup", directory / "remote");
  const Store stranger(directory / "stranger");
  stranger.save("m", model_of({3}));
  ASSERT_EQ(stranger.push(directory / "remote", {"m"}).versions.at(0).number, 2U);
  EXPECT_EQ(contents(Cache(directory / "remote", host), "m"), "3");
}

}  // namespace
}  // namespace mstore::test
