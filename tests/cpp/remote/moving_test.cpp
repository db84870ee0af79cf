// What a push or a pull moves, and what it leaves after an interruption.

#include "model/catalog.hpp"
#include "remote_support.hpp"

namespace mstore::test {
namespace {

using Moving = WithRemote;

struct Interrupted {};

Dict dense_model(std::uint64_t first_seed, std::uint64_t tensors, std::int64_t size) {
  Dict model;
  for (std::uint64_t i = 0; i < tensors; ++i) model.set(cat("w", i), dense_noise(first_seed + i, size));
  return model;
}

TEST_F(Moving, OnlyMissingChunksMoveAndZerosNever) {
  Dict tree = dense_model(1, 3, 5000);
  tree.set("again", dense_noise(1, 5000));
  tree.set("zeros", TensorView::zeros(DType::uint8, {chunk}));
  EXPECT_EQ(publish("m", tree).moved_bytes, 15000);
  const Store host = new_store();
  EXPECT_EQ(host.pull(bucket, {"m"}).moved_bytes, 15000);

  tree.set("w1", dense_noise(9, 5000));
  EXPECT_EQ(publish("m", tree).moved_bytes, 5000);
  EXPECT_EQ(publish("other", tree).moved_bytes, 0);
  const TransferReport report = host.pull(bucket, {"m", "other"});
  EXPECT_EQ(report.moved_bytes_each, (std::vector<std::uint64_t>{5000, 0}));
  EXPECT_EQ(report.logical_bytes, 2 * (20000 + chunk));
  EXPECT_TRUE(same(host.load("other", {.verify = true}), tree));
  EXPECT_EQ(host.seal("m"), bucket.seal("other"));
  EXPECT_EQ(zero_hash, Sha256::of(std::vector<std::byte>(chunk)));
}

TEST_F(Moving, NothingToDoTakesTwoRequestsAndAPollOne) {
  publish("m", model_of({1}));
  const Store host = new_store();
  host.pull(bucket, {"m"});
  EXPECT_EQ(store.push(Remote(folder), {"m"}).requests, 2);
  EXPECT_EQ(host.pull(Remote(folder), {"m"}).requests, 2);
  EXPECT_EQ(host.pull(bucket, {"m"}).requests, 1);
}

TEST_F(Moving, ASmallChangeReadsNeitherStoreAgain) {
  Dict tree = dense_model(1, 40, 100'000);
  publish("m", tree);
  const Store host = new_store();
  host.pull(bucket, {"m"});
  tree.set("w7", dense_noise(99, 100'000));
  store.save("m", tree);
  const std::uint64_t before = bytes_read();
  store.push(bucket, {"m"});
  host.pull(bucket, {"m"});
  EXPECT_LT(bytes_read() - before, 1'000'000);

  // What they remember is not needed.
  for (const char* name : {"hashes", "remotes"}) fs::remove_all(host.path() / name);
  tree.set("w8", dense_noise(100, 100'000));
  publish("m", tree);
  EXPECT_EQ(host.pull(bucket, {"m"}).moved_bytes, 100'000);
}

TEST_F(Moving, RequestsDoNotGrowWithTheHistory) {
  const auto requests_of_a_new_pusher = [&](std::uint64_t seed) {
    const Store other = new_store();
    return other.push(Remote(folder), {other.save("m", model_of({1, seed}))}).requests;
  };
  for (std::uint64_t seed = 2; seed < effort(40, 1000); ++seed) publish("m", model_of({1, seed}));
  EXPECT_LE(requests_of_a_new_pusher(5000), 16);
  EXPECT_EQ(new_store().pull(Remote(folder), {"m"}).moved_bytes, 2000);
  EXPECT_TRUE(bucket.verify().ok());
}

TEST_F(Moving, ASelectionOrSomeRowsFetchOnlyTheirChunks) {
  const TensorView big = dense_noise(1, 3 * chunk);
  const TensorView flat = dense_noise(2, 2 * chunk);
  const TensorView matrix(big.buffer(), 0, DType::uint8, {6, chunk / 2});
  const Dict tree{{"matrix", matrix},
                  {"front", TensorView(flat.buffer(), 0, DType::uint8, {chunk + 1})},
                  {"back", TensorView(flat.buffer(), chunk, DType::uint8, {chunk})},
                  {"small", dense_noise(3, 100)}};
  store.push(bucket, {store.save("m", tree, {.files = {{"config.json", Bytes(std::string("{}"))}}})});
  const auto chunks_fetched = [&] { return (meddler->bytes_read.exchange(0) + chunk / 2) / chunk; };

  const Model model = meddled.open("m");
  EXPECT_EQ(model.file("config.json").view(), "{}");
  EXPECT_TRUE(meddled.diff("m", "m").identical);
  EXPECT_TRUE(same(meddled.load("m", {}, {"small"}), Dict{{"small", dense_noise(3, 100)}}));
  EXPECT_EQ(chunks_fetched(), 0);
  EXPECT_TRUE(
      same(model.rows("matrix", 2, 4), TensorView(big.buffer(), chunk, DType::uint8, {2, chunk / 2})));
  EXPECT_EQ(chunks_fetched(), 1);
  EXPECT_TRUE(same(model.get("back"), Value(tree)["back"]));
  EXPECT_EQ(chunks_fetched(), 1);
  EXPECT_TRUE(same(model.tree(), tree));
  EXPECT_EQ(chunks_fetched(), 3);
  EXPECT_TRUE(mentions(message_of<ArgumentError>([&] { model.rows("matrix", 5, 7); }), "no such rows"));
}

TEST_F(Moving, AnInterruptedPushGoesOnFromItsPacks) {
  store.save("m", dense_model(1, 1, 10 * chunk));
  meddler->decide = [&, packs = 0](const Request& request) mutable {
    return request.is("put", "packs/") && ++packs == 3 ? Fault::stall : Fault::none;
  };
  const auto noted = [&] { return files_in(files_in(store.path() / "remotes").at(0) / "uploads").size(); };
  const auto push_until_stalled = [&] {
    const Monitor stop([&](const Progress&) {
      if (meddler->is_stalled && fs::exists(store.path() / "remotes") && noted() == 2) throw Interrupted();
    });
    store.push(meddled, {"m"});
  };
  EXPECT_THROW(push_until_stalled(), Interrupted);
  EXPECT_EQ(bucket.names(), Names());
  EXPECT_LE(store.push(bucket, {"m"}).moved_bytes, 4 * chunk);
  EXPECT_TRUE(same(pulled("m"), store.load("m")));
  EXPECT_EQ(noted(), 0);
}

TEST_F(Moving, AnInterruptedPullKeepsWhatArrivedAndShowsNoVersion) {
  publish("m", dense_model(1, 7, chunk / 2 * 3));
  for (const bool killed : {false, true}) {
    const Store host = new_store();
    meddler->is_stalled = false;
    meddler->decide = [&, ranges = 0](const Request& request) mutable {
      return request.is("get", "packs/") && ++ranges == 7 ? Fault::stall : Fault::none;
    };
    const auto pull_until_stalled = [&] {
      ::setenv("MSTORE_CONNECTIONS", "1", 1);
      const Monitor stop([&](const Progress& progress) {
        if (!meddler->is_stalled) return;
        require(
            progress.activity == "pulling" && progress.total == 21 * chunk / 2 && progress.done >= 6 * chunk,
            "no progress");
        killed ? ::_exit(0) : throw Interrupted();
      });
      host.pull(meddled, {"m"});
    };
    if (killed) {
      EXPECT_EQ(wait_for(spawn(pull_until_stalled)), 0);
    }
    if (!killed) {
      EXPECT_THROW(pull_until_stalled(), Interrupted);
    }
    ::unsetenv("MSTORE_CONNECTIONS");
    EXPECT_EQ(host.names(), Names());
    EXPECT_LE(host.pull(bucket, {"m"}).moved_bytes, (killed ? 5 : 3) * chunk);
    EXPECT_TRUE(same(host.load("m"), store.load("m")));
    EXPECT_TRUE(host.verify().ok());
    EXPECT_EQ(litter_in(host), Names());
  }
}

TEST_F(Moving, APullHealsWhatItIsToldToVerifyAndWhatIsLost) {
  publish("m", model_of({1, 2}));
  const Store host = new_store();
  host.pull(bucket, {"m"});
  rot(host, "m", "1");
  EXPECT_EQ(host.pull(bucket, {"m"}).moved_bytes, 0);
  EXPECT_EQ(host.pull(bucket, {"m"}, {.verify = true}).raw_bytes, 1000);
  require_intact(host.load("m"));
  fs::remove_all(host.path() / "arena");
  EXPECT_EQ(host.pull(bucket, {"m"}).raw_bytes, 2000);
  require_intact(host.load("m"));
  EXPECT_EQ(host.log("m").size(), 1);
}

TEST_F(Moving, ADamagedChunkIsNeverPushed) {
  store.save("m", model_of({1, 2}));
  store.seal("m");
  rot(store, "m", "2");
  EXPECT_THROW(store.push(bucket, {"m"}), CorruptError);
  EXPECT_EQ(bucket.names(), Names());
}

TEST_F(Moving, AnExportLeavesOnlyItsFile) {
  publish("m", model_of({1, 2}));
  fs::create_directory(directory / "out");
  bucket.export_model("m@" + bucket.seal("m"), directory / "out/m.safetensors");
  require_intact(load_file(directory / "out/m.safetensors"));
  EXPECT_EQ(files_in(directory / "out").size(), 1);
}

TEST_F(Moving, AFolderThatIsSomethingElseIsRefused) {
  store.save("m", model_of({1}));
  EXPECT_TRUE(mentions(message_of<FormatError>([&] { store.push(store.path(), {"m"}); }), "is a store"));
  EXPECT_TRUE(mentions(message_of<FormatError>([&] { store.push(directory, {"m"}); }), "is not a remote"));
  EXPECT_TRUE(mentions(message_of<NotFoundError>([&] { store.pull(bucket, {"m"}); }), "there is no remote"));
  EXPECT_FALSE(fs::exists(folder));
}

}  // namespace
}  // namespace mstore::test
