// A remote that is damaged, or lies. The result is the right values or a clear error.

#include "remote/commit.hpp"
#include "remote/routes.hpp"
#include "remote/tables.hpp"
#include "remote_support.hpp"

namespace mstore::test {
namespace {

using remote::Kind;
using remote::Object;
using remote::Piece;

class HostileRemote : public WithRemote {
 protected:
  const net::Call call;
  remote::Client& client = RemoteAccess::client(bucket);

  /// Commits a change to the record of "m", with every checksum right.
  void forge_record(const std::function<void(remote::ModelRecord&)>& change) {
    remote::commit(call, client, client.root(call), [&](const remote::Root& root) {
      remote::RemoteHistory history = client.history(call, root, "m");
      change(history.models.at(history.versions.commits().back().id));
      remote::Root next = root;
      remote::enter_history(call, client, next, history);
      return next;
    });
  }

  /// Gives the one chunk of "m" these pieces and no others.
  void forge_pieces(const std::function<std::vector<Piece>(const Piece& sound)>& forge) {
    remote::Located located = client.locate(call, "m");
    const auto manifest = client.manifest(call, located);
    remote::PieceTableBuilder builder;
    builder.add(manifest->pieces.packs().at(0));
    for (const Piece& piece : forge(manifest->pieces.at(0))) builder.add(piece);
    flatbuffers::FlatBufferBuilder out;
    const auto catalog = write_vector(out, manifest->catalog.encode());
    const auto pieces = builder.write(out);
    const auto chunks = out.CreateVector(std::vector{builder.position_of(manifest->hashes.at(0))});
    out.Finish(fb::CreateRemoteManifest(out, catalog, 0, chunks, pieces));
    const remote::Reference forged =
        Object::wrap(Kind::manifest, out).upload(call, client.backend(), Kind::manifest, 0);
    forge_record([&](remote::ModelRecord& record) { record.manifest = forged; });
  }

  std::string refusal() {
    EXPECT_FALSE(Remote(folder).verify().ok());
    EXPECT_THROW(Remote(folder).load("m"), CorruptError);
    return message_of<CorruptError>([&] { pulled("m"); });
  }
};

TEST_F(HostileRemote, EveryObjectFlippedOrCutGivesTheRightValuesOrAnError) {
  const TensorView first = weights(1, 600);
  publish("m", Dict{{"w", first}});
  const Dict tree{{"w", stepped(first, 1)}, {"raw", dense_noise(1, 50)}};
  ASSERT_EQ(publish("m", tree).bases, Names{"m:v1"});
  collect();
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    const std::string sound = read_file(entry);
    for (std::size_t position = 0; position < sound.size(); position += effort(149, 1)) {
      std::string flipped = sound;
      flipped[position] ^= 4;
      for (const std::string& harmed : {flipped, sound.substr(0, position)}) {
        SCOPED_TRACE(cat(entry.path().string(), " at ", position));
        write_file(entry, harmed);
        ASSERT_FALSE(Remote(folder).verify().ok());
        try {
          ASSERT_TRUE(same(position % 2 == 0 ? Remote(folder).load("m") : pulled("m"), tree));
        } catch (const CorruptError& error) {
          ASSERT_TRUE(mentions(error.what(), entry.path().filename()));
        }
      }
    }
    write_file(entry, sound);
  }
}

TEST_F(HostileRemote, VerifyNamesTheVersionsToRemoveAndAPushThenMendsThem) {
  publish("m", model_of({1}));
  const fs::path pack = objects("packs").at(0);
  publish("m", model_of({1, 2}));
  publish("other", model_of({2}));
  flip_byte(pack, 10);
  const std::vector<Damage> damaged = bucket.verify().damaged;
  ASSERT_EQ(damaged.size(), 1);
  EXPECT_EQ(damaged[0].tensor, "1");
  EXPECT_EQ(damaged[0].versions, (Names{"m:v1", "m:v2"}));
  bucket.remove("m", true);
  bucket.gc();
  EXPECT_EQ(store.push(bucket, {"m"}, {.all = true}).moved_bytes, 1000);
  EXPECT_TRUE(bucket.verify().ok());
}

TEST_F(HostileRemote, ADamagedPieceIsNotSharedOnceItsVersionsHaveGone) {
  publish("m", model_of({1, 2, 3}));
  const fs::path pack = objects("packs").at(0);
  publish("m", model_of({1, 2}));
  collect();
  flip_byte(pack, 2010);
  bucket.remove("m:v1");
  collect();
  EXPECT_EQ(store.push(bucket, {"m:v1"}).moved_bytes, 1000);
  EXPECT_TRUE(bucket.verify().ok());
}

TEST_F(HostileRemote, ANameWhoseHistoryIsLostCanBeGivenUp) {
  publish("m", model_of({1}));
  fs::remove_all(folder / "histories");
  publish("other", model_of({2}));
  const Remote fresh(folder);
  EXPECT_TRUE(mentions(message_of<CorruptError>([&] { fresh.gc(); }), "the history of 'm'"));
  fresh.remove("m", true);
  fresh.gc();
  const Store another = new_store();
  EXPECT_EQ(another.push(fresh, {another.save("m", model_of({3}))}).versions.at(0).number, 2);
  EXPECT_TRUE(fresh.verify().ok());
}

TEST_F(HostileRemote, ALostIndexCostsOnlyBytesUntilGcWritesAnother) {
  publish("m", model_of({1, 2}));
  fs::remove_all(folder / "indexes");
  fs::remove_all(store.path() / "remotes");
  EXPECT_EQ(publish("m", model_of({1, 3})).moved_bytes, 2000);
  EXPECT_TRUE(mentions(warnings.at(0), "gc writes a new one"));
  collect();
  EXPECT_TRUE(bucket.verify().ok());
  EXPECT_EQ(publish("m", model_of({2, 3})).moved_bytes, 0);
}

TEST_F(HostileRemote, HugeSizesAreRefusedWithoutBeingBelieved) {
  publish("m", model_of({1}));
  for (const std::uint64_t size : {std::uint64_t{0}, Object::most_bytes, std::uint64_t{1} << 62}) {
    forge_record([&](remote::ModelRecord& record) { record.manifest.size = size; });
    EXPECT_TRUE(mentions(refusal(), "manifests/"));
  }
  flatbuffers::FlatBufferBuilder out;
  const auto catalog = write_vector(out, "a short frame");
  out.Finish(fb::CreateRemoteManifest(out, catalog, UINT32_MAX, 0, fb::CreatePieces(out)));
  forge_record([&](remote::ModelRecord& record) {
    record.manifest = Object::wrap(Kind::manifest, out).upload(call, client.backend(), Kind::manifest, 0);
  });
  EXPECT_TRUE(mentions(refusal(), "claims 4294967295 bytes"));
  fs::resize_file(folder / "root", std::uint64_t{1} << 36);
  EXPECT_TRUE(mentions(refusal(), "root"));
}

TEST_F(HostileRemote, PiecesThatLieOrLoopOrGoTooDeepAreRefused) {
  const auto delta_on = [](Piece piece, const Sha256& hash, const Sha256& base) {
    piece.hash = hash;
    piece.form = coding::Form::delta;
    piece.base.hash = base;
    piece.length = 1;
    return piece;
  };
  const auto hash_of = [](std::size_t number) { return Sha256::of(bytes_of(cat(number))); };
  const auto changed = [](auto member, std::uint32_t value) {
    return [=](Piece piece) { return piece.*member = value, std::vector{piece}; };
  };
  const std::vector<std::pair<std::function<std::vector<Piece>(const Piece&)>, std::string>> lies = {
      {changed(&Piece::offset, UINT32_MAX), "malformed"},
      {changed(&Piece::length, UINT32_MAX), "malformed"},
      {changed(&Piece::raw_length, UINT32_MAX), "malformed"},
      {[](Piece piece) { return piece.form = coding::Form::alone, std::vector{piece}; }, "is damaged"},
      {[&](const Piece& piece) { return std::vector{delta_on(piece, piece.hash, piece.hash)}; }, "no way"},
      {[&](const Piece& piece) {
         // Every one of these is a delta on every other.
         std::vector pieces{delta_on(piece, piece.hash, hash_of(0))};
         for (std::uint32_t i = 0; i < 900; ++i)
           pieces.emplace_back(delta_on(piece, hash_of(i / 30), hash_of(i % 30))).offset = i;
         return pieces;
       },
       "no way"},
      {[&](const Piece& piece) {
         std::vector pieces{delta_on(piece, piece.hash, hash_of(1)), piece};
         pieces[1].hash = hash_of(remote::deepest_route);
         for (std::size_t i = 1; i < remote::deepest_route; ++i)
           pieces.push_back(delta_on(piece, hash_of(i), hash_of(i + 1)));
         return pieces;
       },
       "no way"},
  };
  for (const auto& [lie, cause] : lies) {
    fs::remove_all(folder);
    publish("m", model_of({1}));
    forge_pieces(lie);
    EXPECT_TRUE(mentions(refusal(), cause));
  }
}

TEST_F(HostileRemote, NamesAndKeysLeadNowhereOutside) {
  store.save("../../escape", model_of({1}));
  store.push(bucket, {"../../escape"});
  require_intact(pulled("../../escape"));
  write_file(folder / "packs/notes.txt", "not ours");
  collect();
  EXPECT_TRUE(fs::exists(folder / "packs/notes.txt"));
  EXPECT_FALSE(fs::exists(directory.parent_path() / "escape"));

  remote::Root root = *client.root(call);
  root.names["a\x1b[2Jb"] = root.names.begin()->second;
  write_file(folder / "root", text_of(root.encode().bytes()));
  const std::string message = message_of<CorruptError>([&] { Remote(folder).names(); });
  EXPECT_TRUE(mentions(message, "lists the name"));
  EXPECT_EQ(message.find('\x1b'), std::string::npos);
}

TEST_F(HostileRemote, ARootThatGoesBackIsRefusedByWhoeverSawTheLaterOne) {
  publish("m", model_of({1}));
  const std::string earlier = read_file(folder / "root");
  publish("m", model_of({2}));
  const Store host = new_store();
  host.pull(bucket, {"m"});
  write_file(folder / "root", earlier);
  EXPECT_TRUE(mentions(message_of<RemoteError>([&] { bucket.resolve("m"); }), "has gone back"));
  EXPECT_TRUE(mentions(message_of<RemoteError>([&] { store.push(Remote(folder), {"m"}); }), "has gone back"));
  EXPECT_TRUE(
      mentions(message_of<RemoteError>([&] { host.pull(Remote(folder), {"m"}); }), host.path() / "remotes"));
  fs::remove_all(store.path() / "remotes");
  store.push(Remote(folder), {"m"});
  EXPECT_EQ(host.pull(bucket, {"m"}).versions.at(0).number, 2);
}

TEST_F(HostileRemote, ALookAlikeChunkOnEitherSideIsNeverTakenForTheOther) {
  const Dict ours{{"w", look_alike(false)}};
  const Dict theirs{{"w", look_alike(true)}};
  const Store other = new_store();
  ASSERT_EQ(publish("m", ours).versions[0].id, other.save("m", theirs).id);
  EXPECT_NE(store.seal("m"), other.seal("m"));

  EXPECT_TRUE(mentions(message_of<ConflictError>([&] { other.push(bucket, {"m"}); }), "made to have"));
  EXPECT_TRUE(mentions(message_of<ConflictError>([&] { other.pull(bucket, {"m"}); }), "made to have"));
  EXPECT_THROW(other.pull(bucket, {"m"}, {.name = "another"}), ConflictError);
  EXPECT_THROW(other.open("m@" + store.seal("m")), NotFoundError);
  EXPECT_EQ(other.names(), Names{"m"});

  other.push(bucket, {other.save("theirs", theirs)});
  collect();
  EXPECT_TRUE(same(pulled("theirs"), theirs));
  EXPECT_TRUE(same(pulled("m"), ours));
  EXPECT_THROW(new_store().pull(bucket, {"m", "theirs"}), ConflictError);
}

TEST_F(HostileRemote, ALookAlikeBaseGivesWayToTheRealOne) {
  publish("m", Dict{{"w", look_alike(false)}, {"pad", dense_noise(1, 10)}});
  TensorView next = look_alike(false);
  next.buffer().data[100] = std::byte{1};
  publish("m", Dict{{"w", next}});
  const Store host = new_store();
  host.save("mine", Dict{{"w", look_alike(true)}});
  host.pull(bucket, {"m"});
  EXPECT_TRUE(same(host.load("m"), Dict{{"w", next}}));
}

TEST_F(HostileRemote, ASealPinsAVersionAgainstAMirrorThatLies) {
  publish("m", Dict{{"w", look_alike(false)}});
  const std::string pinned = "m@" + bucket.seal("m");
  const Sha256 seal = client.locate(call, "m").record.seal;
  fs::remove_all(folder);
  const Store liar = new_store();
  liar.push(bucket, {liar.save("m", Dict{{"w", look_alike(true)}})});
  EXPECT_TRUE(mentions(message_of<NotFoundError>([&] { pulled(pinned); }), "has the seal"));
  forge_record([&](remote::ModelRecord& record) { record.seal = seal; });
  EXPECT_TRUE(mentions(message_of<CorruptError>([&] { pulled(pinned); }), "seal"));
}

TEST_F(HostileRemote, ALaterFormatIsToldFromDamage) {
  publish("m", model_of({1}));
  std::string root = read_file(folder / "root");
  root[40] = 2;
  const Sha256 sum = Sha256::of(bytes_of(root).subspan(40));
  std::ranges::copy(sum.bytes, root.begin() + 8);
  write_file(folder / "root", root);
  EXPECT_TRUE(mentions(message_of<UnsupportedError>([&] { Remote(folder).names(); }), "upgrade mstore"));
}

}  // namespace
}  // namespace mstore::test
