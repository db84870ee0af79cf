// Rivals, forced in at the worst moment. tools/checks/guards.py takes out the guard behind each of these, to
// show that its test then fails.

#include <future>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "remote_support.hpp"

namespace mstore::test {
namespace {

using namespace std::chrono_literals;

class RemoteRaces : public WithRemote {
 protected:
  /// Leaves "m" in a pack that is mostly dead.
  void make_a_wasteful_pack() const {
    publish("old", model_of({1, 2, 3, 4}));
    publish("m", model_of({1}));
    bucket.remove("old", true);
  }
  void expect_whole(const std::string& ref) {
    EXPECT_NO_THROW(require_intact(pulled(ref)));
    EXPECT_TRUE(bucket.verify().ok());
  }
  void push_from_elsewhere(const std::string& name, const Dict& tree) {
    const Store other = new_store();
    other.push(bucket, {other.save(name, tree)});
  }
};

TEST_F(RemoteRaces, GcDeletesAPackThatAPushMeantToShare) {
  publish("old", model_of({1}));
  store.save("m", model_of({1, 2}));
  meddler->before("put", "packs/", [&] {
    bucket.remove("old", true);
    collect();
  });
  store.push(meddled, {"m"});
  expect_whole("m");
}

TEST_F(RemoteRaces, GcTakesAStalledPushsPacksForLitter) {
  publish("other", model_of({1}));
  store.save("m", model_of({2}));
  meddler->before("put_if", "root", [&] { EXPECT_EQ(collect().removed_segments, 1); });
  store.push(meddled, {"m"});
  expect_whole("m");
}

TEST_F(RemoteRaces, WithinTheGraceAStalledPushSendsNothingTwice) {
  make_a_wasteful_pack();
  store.save("new", model_of({5}));
  meddler->before("put_if", "root", [&] { bucket.gc(); });
  EXPECT_EQ(store.push(meddled, {"new"}).moved_bytes, 1000);
  expect_whole("new");
}

TEST_F(RemoteRaces, APushCommitsWhileGcMarks) {
  publish("old", model_of({1}));
  bucket.remove("old", true);
  meddler->before("put_if", "root", [&] { EXPECT_EQ(publish("m", model_of({1})).moved_bytes, 0); });
  meddled.gc({.grace = 0s});
  expect_whole("m");
}

TEST_F(RemoteRaces, GcSparesWhatIsAboveItsFloor) {
  make_a_wasteful_pack();
  store.save("new", model_of({5}));
  meddler->before("put_if", "root", [&] { EXPECT_EQ(bucket.gc().freed_bytes, 0); });
  store.push(meddled, {"new"});
  expect_whole("new");
}

TEST_F(RemoteRaces, ASlowClockStillStampsAboveTheFloor) {
  make_a_wasteful_pack();
  collect();
  meddler->skew = -1000h;
  store.save("new", model_of({5}));
  const auto stopped_before_its_commit = [&](const Request& request) {
    return request.is("put_if", "root") ? Fault::error : Fault::none;
  };
  meddler->decide = stopped_before_its_commit;
  EXPECT_THROW(store.push(meddled, {"new"}), RemoteError);
  EXPECT_EQ(store.push(bucket, {"new"}).moved_bytes, 0);
  expect_whole("new");
}

TEST_F(RemoteRaces, ALateDeleteMissesWhatWasUploadedAgain) {
  publish("m", model_of({1}));
  bucket.remove("m", true);
  meddler->before("remove", "", [&] { store.push(bucket, {"m"}); });
  EXPECT_EQ(meddled.gc({.grace = 0s}).removed_segments, 1);
  expect_whole("m");
}

TEST_F(RemoteRaces, ACommitWhoseAnswerIsLostIsMadeOnce) {
  for (std::uint64_t seed = 1; seed <= 3; ++seed)
    bucket.promote(publish("m", model_of({seed})).versions[0], "live");
  meddler->decide = [&, landed = false, overtaken = false](const Request& request) mutable {
    if (request.is("put_if", "root") && !std::exchange(landed, true)) return Fault::echo;
    if (landed && !std::exchange(overtaken, true)) bucket.tag("m:v1", "rival");
    return Fault::none;
  };
  EXPECT_EQ(meddled.rollback("m", "live").number, 2);
  EXPECT_EQ(bucket.resolve("m:live").number, 2);
  EXPECT_EQ(bucket.resolve("m:rival").number, 1);
}

TEST_F(RemoteRaces, ARepackIsSweptBeforeItCommits) {
  make_a_wasteful_pack();
  meddler->before("put_if", "root", [&] {
    // So that the rival leaves the old pack, and the repack is still wanted afterwards.
    push_from_elsewhere("again", model_of({1, 2, 3, 4}));
    EXPECT_EQ(collect().removed_segments, 1);
    bucket.remove("again", true);
  });
  EXPECT_EQ(meddled.gc({.grace = 0s}).repacked_segments, 1);
  expect_whole("m");
}

TEST_F(RemoteRaces, ASlowGcDoesNotReviveWhatAnotherDeleted) {
  make_a_wasteful_pack();
  publish("doomed", model_of({7}));
  meddler->before("put_if", "root", [&] {
    bucket.remove("doomed", true);
    collect();
  });
  meddled.gc({.grace = 0s});
  EXPECT_EQ(bucket.names(), Names{"m"});
  EXPECT_EQ(store.push(bucket, {"doomed"}).moved_bytes, 1000);
  expect_whole("doomed");
}

TEST_F(RemoteRaces, APullOutlivesARepack) {
  for (const char* next : {"histories/", "manifests/", "packs/"}) {
    for (const fs::path& leftover : {folder, store.path()}) fs::remove_all(leftover);
    make_a_wasteful_pack();
    const auto reader = std::make_shared<Meddler>(folder);
    reader->before("get", next, [&] { EXPECT_EQ(collect().repacked_segments, 1); });
    const Store host = new_store();
    host.pull(RemoteAccess::make(reader), {"m"});
    require_intact(host.load("m"));
  }
}

TEST_F(RemoteRaces, AnOpenModelOutlivesARepackButNotItsRemoval) {
  publish("old", model_of({1, 2, 3, 4, 5}));
  publish("m", model_of({1, 2}));
  const Model model = meddled.open("m");
  bucket.remove("old", true);
  collect();
  require_intact(model.tree({"1"}));
  bucket.remove("m", true);
  collect();
  EXPECT_TRUE(mentions(message_of<NotFoundError>([&] { model.get("2"); }), "was removed"));
}

TEST_F(RemoteRaces, APullOfANameWhoseVersionGoesTakesTheNext) {
  publish("m", model_of({1}));
  meddler->before("get", "packs/", [&] {
    publish("m", model_of({2}));
    bucket.prune("m", 1);
    collect();
  });
  EXPECT_EQ(new_store().pull(meddled, {"m"}).versions.at(0).number, 2);
}

TEST_F(RemoteRaces, PacksOutliveTheirLastUseByTheGrace) {
  publish("m", model_of({1}));
  const Model model = bucket.open("m");
  bucket.remove("m", true);
  meddler->skew = 100h;
  EXPECT_EQ(meddled.gc().dead_bytes, 1000);
  meddler->skew = 123h;
  EXPECT_EQ(meddled.gc().removed_segments, 0);
  require_intact(model.tree());
  meddler->skew = 125h;
  EXPECT_EQ(meddled.gc().removed_segments, 1);
  EXPECT_EQ(objects("packs").size() + objects("indexes").size(), 0);
}

TEST_F(RemoteRaces, GcDeletesNothingWhileARecordIsUnreadable) {
  make_a_wasteful_pack();
  collect();
  publish("litter", model_of({9}));
  bucket.remove("litter", true);
  const remote::Located located = RemoteAccess::client(bucket).locate(net::Call(), "m");
  const remote::Key history = RemoteAccess::client(bucket).root(net::Call())->names.at("m").history.key;
  for (const std::string& key : {std::string("root"), history.path(remote::Kind::history),
                                 located.record.manifest.key.path(remote::Kind::manifest)}) {
    const std::string sound = read_file(folder / key);
    for (const bool missing : {false, true}) {
      missing ? void(fs::remove(folder / key)) : flip_byte(folder / key, sound.size() / 2);
      const std::uint64_t before = bytes_under(folder);
      EXPECT_THROW(Remote(folder).gc({.grace = 0s}), Error) << key;
      if (key == "root") {
        EXPECT_THROW(store.push(Remote(folder), {"m"}), CorruptError);
      }
      EXPECT_EQ(bytes_under(folder), before) << key;
    }
    write_file(folder / key, sound);
  }
  expect_whole("m");
}

TEST_F(RemoteRaces, TwoFirstPushesBothLand) {
  store.save("m", model_of({1}));
  meddler->before("put_if", "root", [&] { push_from_elsewhere("m", model_of({2})); });
  EXPECT_EQ(store.push(meddled, {"m"}).versions.at(0).number, 2);
  expect_whole("m:v1");
}

TEST_F(RemoteRaces, AnExpectationIsHeldAgainstTheRootThatIsReplaced) {
  const Version first = publish("m", model_of({1})).versions[0];
  store.save("m", model_of({2}));
  meddler->before("put_if", "root", [&] { push_from_elsewhere("m", model_of({3})); });
  EXPECT_THROW(store.push(meddled, {"m"}, {.expect = first}), ConflictError);
  EXPECT_EQ(numbers_of(bucket.log("m")), (std::vector<std::uint64_t>{2, 1}));
}

TEST_F(RemoteRaces, AnOvertakenPushTakesNeitherTheNameNorTheTagBack) {
  publish("m", model_of({1}));
  store.save("m", model_of({2}), {}, {.tags = {"live"}});
  meddler->before("put_if", "root", [&] {
    store.save("m", model_of({3}), {}, {.tags = {"live"}});
    store.push(bucket, {"m:live"});
  });
  EXPECT_EQ(store.push(meddled, {"m:live"}).versions.at(0).number, 2);
  EXPECT_EQ(numbers_of(bucket.log("m")), (std::vector<std::uint64_t>{3, 2, 1}));
  EXPECT_EQ(bucket.resolve("m:live").number, 3);
}

TEST_F(RemoteRaces, AnOvertakenPullDoesNotTakeTheTagBack) {
  bucket.tag(publish("m", model_of({1})).versions[0], "live");
  const Store host = new_store();
  meddler->before("get", "packs/", [&] {
    bucket.tag(publish("m", model_of({2})).versions[0], "live");
    host.pull(bucket, {"m:live"});
  });
  host.pull(meddled, {"m:live"});
  EXPECT_EQ(host.resolve("m:live").number, 2);
}

TEST_F(RemoteRaces, ALongPushKeepsThePacksThatItHasCommitted) {
  store.save("m", Dict{{"w", dense_noise(1, 13 * chunk)}});
  Environment hasty = EnvironmentScope::innermost();
  hasty.commit_interval = 0s;
  const EnvironmentScope scope(hasty);
  ::setenv("MSTORE_CONNECTIONS", "1", 1);
  meddler->before("put", "manifests/", [&] { EXPECT_GT(bucket.gc().dead_bytes, 0); });
  EXPECT_EQ(store.push(meddled, {"m"}).moved_bytes, 13 * chunk);
  ::unsetenv("MSTORE_CONNECTIONS");
  EXPECT_TRUE(bucket.verify().ok());
}

TEST_F(RemoteRaces, AGcThatIsOvertakenDoesOnlyTheNewWorkAgain) {
  make_a_wasteful_pack();
  std::uint64_t rivals = 0;
  std::size_t manifests_written = 0;
  meddler->decide = [&](const Request& request) {
    manifests_written += request.is("put", "manifests/") ? 1 : 0;
    // Each shares a chunk that gc has moved, and one that it took for dead.
    if (request.is("put_if", "root") && rivals < 3) push_from_elsewhere("m", model_of({1, 2, 10 + rivals++}));
    return Fault::none;
  };
  meddled.gc({.grace = 0s});
  EXPECT_EQ(manifests_written, 1);
  for (const Version& version : bucket.log("m")) expect_whole(version.ref());
  EXPECT_EQ(publish("next", model_of({1, 2, 12})).moved_bytes, 0);
  collect();
  expect_whole("next");
  EXPECT_EQ(bucket.usage().coded_bytes, 5000);
}

/// The model is plain: a version that was acknowledged and not removed has the values that it was saved with.
TEST_F(RemoteRaces, ThreadsPushPullRemoveAndCollectTogether) {
  const auto tree_of = [](std::uint64_t step) {
    return Dict{
        {"w", stepped(weights(1, 2000), step, 20)}, {"shared", dense_noise(step % 3, 3000)}, {"step", step}};
  };
  const auto require_right = [&](const Value& tree) {
    require(same(tree, tree_of(static_cast<std::uint64_t>(tree["step"].as<std::int64_t>()))), "wrong values");
  };
  publish("m", tree_of(0));
  bucket.tag("m", "first");
  const std::uint64_t rounds = effort(8, 300);
  std::mutex mutex;
  std::set<std::uint64_t> acknowledged{1};
  std::set<std::uint64_t> removed;
  std::atomic<int> pushers = 2;
  // A push that gc overtakes without end gives up, as it would on a slow machine.
  std::map<std::uint64_t, int> gcs_during_push;
  const auto may_collect = [&] {
    const std::lock_guard lock(mutex);
    return std::ranges::all_of(gcs_during_push, [](auto& push) { return ++push.second <= 20; });
  };
  std::vector<std::future<void>> actors;
  const auto start = [&](const std::function<void(const Store&, const Remote&)>& work) {
    actors.push_back(std::async(std::launch::async, [work, own = new_store(), this] {
      const QuickDisk disk;
      work(own, Remote(folder));
    }));
  };
  const auto repeat = [&](const std::function<void(const Store&, const Remote&)>& step) {
    start([&pushers, step](const Store& own, const Remote& remote) {
      for (std::minstd_rand random; pushers > 0; std::this_thread::sleep_for(1ms * (random() % 40)))
        step(own, remote);
    });
  };
  for (const std::uint64_t pusher : {1UL, 2UL}) {
    start([&, pusher](const Store& own, const Remote& remote) {
      const std::shared_ptr<void> done(nullptr, [&](void*) { --pushers; });
      for (std::uint64_t round = 0; round < rounds; ++round) {
        {
          const std::lock_guard lock(mutex);
          gcs_during_push[pusher] = 0;
        }
        const Version version = own.push(remote, {own.save("m", tree_of(1000 * pusher + round))}).versions[0];
        const std::lock_guard lock(mutex);
        gcs_during_push.erase(pusher);
        require(acknowledged.insert(version.number).second, "a number was given twice");
      }
    });
  }
  repeat([&](const Store& own, const Remote& remote) {
    require_right(own.load(own.pull(remote, {"m"}).versions[0]));
  });
  repeat([&](const Store&, const Remote& remote) { require_right(remote.load("m:first")); });
  repeat([&](const Store&, const Remote& remote) {
    const std::vector<std::uint64_t> numbers = numbers_of(remote.prune("m", 3));
    const std::lock_guard lock(mutex);
    removed.insert(numbers.begin(), numbers.end());
  });
  for (int i = 0; i < 2; ++i) {
    repeat([&](const Store&, const Remote& remote) {
      if (may_collect()) remote.gc({.grace = 0s});
    });
  }
  for (std::future<void>& actor : actors) EXPECT_NO_THROW(actor.get());

  std::erase_if(acknowledged, [&](std::uint64_t number) { return removed.contains(number); });
  EXPECT_EQ(numbers_of(bucket.log("m")), std::vector(acknowledged.rbegin(), acknowledged.rend()));
  for (const Version& version : bucket.log("m")) require_right(pulled(version));
  EXPECT_TRUE(bucket.verify().ok());
}

}  // namespace
}  // namespace mstore::test
