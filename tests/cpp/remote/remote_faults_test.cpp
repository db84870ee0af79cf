// Each request of each operation fails in turn, in each way, on each back end that can be written.

#include <csignal>

#include "remote_support.hpp"
#include "support/minio.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

struct Stopped {};

Dict faults_model(std::uint64_t version) {
  const TensorView base = weights(1, 2000);
  return {{"w", version == 1 ? base : stepped(base, version, 20)},
          {"own", dense_noise(version, version == 1 ? 9000 : 500)}};
}

/// The remote has v1 and v2, and v1 alone needs most of its pack.
struct Stage {
  Store trainer;
  Store host;
  std::string location;
};

struct Operation {
  std::string name;
  std::function<void(const Stage&, const Remote&)> run;
  std::function<bool(const Stage&, const Remote&)> is_done;
};

std::vector<Operation> operations() {
  return {
      {"first push",
       [](const Stage& stage, const Remote& remote) { stage.trainer.push(remote, {"m:v1", "m:v2"}); },
       [](const Stage&, const Remote& remote) {
         return remote.names() == Names{"m"} && remote.log("m").size() == 2;
       }},
      {"push", [](const Stage& stage, const Remote& remote) { stage.trainer.push(remote, {"m:live"}); },
       [](const Stage&, const Remote& remote) {
         return remote.log("m").size() == 3 && remote.resolve("m:live").number == 3;
       }},
      {"pull", [](const Stage& stage, const Remote& remote) { stage.host.pull(remote, {"m"}); },
       [](const Stage& stage, const Remote&) { return stage.host.names() == Names{"m"}; }},
      {"promote", [](const Stage&, const Remote& remote) { remote.promote("m:v2", "prod"); },
       [](const Stage&, const Remote& remote) {
         return remote.resolve("m:prod").number == 2 && remote.resolve("m:prod~1").number == 1;
       }},
      {"gc", [](const Stage&, const Remote& remote) { remote.gc({.grace = std::chrono::seconds(0)}); },
       [](const Stage&, const Remote& remote) { return remote.usage().dead_bytes == 0; }},
  };
}

class RemoteFaults : public WithRemote, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "s3" && may_skip_minio()) GTEST_SKIP() << "MinIO is not installed";
    for (std::uint64_t version = 1; version <= 3; ++version) store.save("m", faults_model(version));
    store.tag("m:v3", "live");
  }

  Stage set_stage(const Operation& operation) {
    for (const char* leftover : {"remote", "host", "store/remotes"}) fs::remove_all(directory / leftover);
    Stage stage{store, Store(directory / "host"), GetParam() == "s3" ? fresh_s3_location() : folder.string()};
    if (operation.name == "first push") return stage;
    const Remote remote(stage.location);
    for (const char* ref : {"m:v1", "m:v2"}) store.push(remote, {ref});
    if (operation.name == "promote") remote.tag("m:v1", "prod");
    if (operation.name == "gc") remote.remove("m:v1");
    return stage;
  }

  static void require_whole(const Stage& stage, const Operation& operation) {
    const Remote remote(stage.location);
    if (operation.name != "first push") remote.resolve("m:v2");
    if (remote.names().empty()) return;
    require(remote.verify().ok(), "the remote is damaged");
    for (const Version& version : remote.log("m"))
      require(same(remote.load(version), faults_model(version.number)), "a version has other values");
    if (!stage.host.names().empty())
      require(same(stage.host.load("m"), faults_model(2)), "the host has other values");
  }

  static void check_and_repeat(const Stage& stage, const Operation& operation, bool acknowledged) {
    const Remote remote(stage.location);
    require_whole(stage, operation);
    if (!acknowledged) operation.run(stage, remote);
    require(operation.is_done(stage, remote), "it is not done");
    if (!acknowledged) require_whole(stage, operation);
  }

  /// Calls `attempt` with each operation and each request's position, until it says that there were fewer.
  /// The usual run takes a sample, which differs with `phase`.
  void for_each_request(std::size_t phase,
                        const std::function<bool(const Operation&, std::size_t)>& attempt) {
    const std::size_t stride = effort(GetParam() == "s3" ? 41 : 5, 1);
    for (const Operation& operation : operations()) {
      for (std::size_t position = phase++ * 3 % stride; position < 40; position += stride) {
        SCOPED_TRACE(cat(operation.name, ", request ", position));
        if (!attempt(operation, position)) break;
      }
    }
  }
};

TEST_P(RemoteFaults, AFailedRequestLosesNothingAndRepeatingFinishes) {
  for (const Fault fault :
       {Fault::error, Fault::cut_body, Fault::wrong_body, Fault::lost_answer, Fault::echo, Fault::stall}) {
    SCOPED_TRACE(static_cast<int>(fault));
    for_each_request(static_cast<std::size_t>(fault), [&](const Operation& operation, std::size_t position) {
      const Stage stage = set_stage(operation);
      const auto faulty = std::make_shared<Meddler>(stage.location);
      std::size_t requests = 0;
      faulty->decide = [&](const Request&) { return requests++ == position ? fault : Fault::none; };
      bool acknowledged = false;
      try {
        const Monitor stop([&](const Progress&) { faulty->is_stalled ? throw Stopped() : void(); });
        operation.run(stage, RemoteAccess::make(faulty));
        acknowledged = true;
      } catch (const RemoteError&) {
        EXPECT_TRUE(fault != Fault::wrong_body && fault != Fault::echo) << "these should be ridden out";
      } catch (const Stopped&) {
        EXPECT_EQ(fault, Fault::stall);
      }
      check_and_repeat(stage, operation, acknowledged);
      return requests > position;
    });
  }
}

TEST_P(RemoteFaults, AKillAtAnyRequestLosesNothingAndRepeatingFinishes) {
  for_each_request(0, [&](const Operation& operation, std::size_t position) {
    const Stage stage = set_stage(operation);
    const int status = wait_for(spawn([&] {
      const auto fatal = std::make_shared<Meddler>(stage.location);
      fatal->decide = [&, requests = std::size_t{0}](const Request&) mutable {
        if (requests++ == position) ::raise(SIGKILL);
        return Fault::none;
      };
      operation.run(stage, RemoteAccess::make(fatal));
    }));
    EXPECT_TRUE(status == 0 || status == -SIGKILL);
    check_and_repeat(stage, operation, status == 0);
    return status != 0;
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, RemoteFaults, testing::Values("folder", "s3"),
                         [](const auto& backend) { return backend.param; });

using FolderRemote = WithRemote;

TEST_F(FolderRemote, APowerCutLeavesEveryAcknowledgedVersionWhole) {
  for (std::uint64_t version = 1; version <= 2; ++version) store.save("m", faults_model(version));
  const fs::path disk_root = directory / "disk";
  fs::create_directory(disk_root);
  std::map<Image, std::uint64_t> images;
  {
    SimulatedDisk disk(disk_root);
    std::uint64_t acknowledged = 0;
    const Remote remote(disk_root / "remote");
    const auto cut_power = [&] {
      for (const Image& image : disk.after_power_cut()) images[image] = acknowledged;
    };
    const auto watcher = std::make_shared<Meddler>(remote.location());
    // Between requests, and with one at a time, so that no other is under way.
    ::setenv("MSTORE_CONNECTIONS", "1", 1);
    watcher->decide = [&](const Request& request) {
      if (request.is("put_if", "root") || request.verb == "remove") cut_power();
      return Fault::none;
    };
    store.push(remote, {"m:v1"});
    acknowledged = 1;
    store.push(RemoteAccess::make(watcher), {"m:v2"});
    acknowledged = 2;
    cut_power();
    remote.remove("m:v1");
    RemoteAccess::make(watcher).gc({.grace = std::chrono::seconds(0)});
    cut_power();
    ::unsetenv("MSTORE_CONNECTIONS");
  }
  EXPECT_GT(images.size(), 4);
  for (std::size_t seen = 0; const auto& [image, acknowledged] : images) {
    if (seen++ % effort(23, 1) != 0) continue;
    write_image(image, directory / "after");
    const Remote remote(directory / "after/remote");
    ASSERT_TRUE(same(remote.load(cat("m:v", acknowledged)), faults_model(acknowledged)));
    ASSERT_TRUE(remote.verify().ok());
  }
}

}  // namespace
}  // namespace mstore::test
