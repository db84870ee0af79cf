// Damage of every kind gives an error with its cause or the right data, and can be healed.

#include <cerrno>
#include <cstring>

#include "base/digest.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

class Damaged : public Scratch {
 protected:
  /// Calls `check` with each byte flipped in turn, and with the file cut to each shorter length.
  void for_each_injury(const fs::path& path, std::size_t step, const std::function<void()>& check) {
    const std::string sound = read_file(path);
    for (std::size_t position = 0; position < sound.size() && !HasFailure(); position += step) {
      SCOPED_TRACE(cat(path.string(), " at ", position));
      flip_byte(path, position);
      check();
      write_file(path, sound.substr(0, position));
      check();
      write_file(path, sound);
    }
  }

  const Dict older = model_of({1, 2}, 100);
  const Dict newer = model_of({1, 3}, 100);
  const Attachments attachments{{{"step", 7}}, {{"config.json", Bytes("{}")}}};
};

TEST_F(Damaged, FileGivesAnErrorOrTheRightData) {
  const fs::path path = directory / "model.mstore";
  const std::string id = save_file(older, path, attachments);
  std::size_t refused = 0;
  for_each_injury(path, 1, [&] {
    for (const Mode mode : {Mode::readonly, Mode::copy}) {
      try {
        const Model model = open_file(path, {mode, true});
        EXPECT_TRUE(same(model.tree(), older) && same(model.metadata(), attachments.metadata));
        EXPECT_TRUE(model.id() == id && model.file("config.json").view() == "{}");
      } catch (const Error& error) {
        EXPECT_TRUE(mentions(error.what(), "model.mstore"));
        ++refused;
      }
    }
  });
  // Only the padding between chunks is not covered by a hash.
  EXPECT_GE(refused, 4 * fs::file_size(path) - 2 * 3 * 64);
}

TEST_F(Damaged, StoreGivesAnErrorOrTheRightData) {
  store.save("m", older, attachments, {{"first"}});
  store.save("m", newer);
  std::vector<fs::path> files = {store.path() / "format"};
  for (const char* folder : {"arena", "manifests", "refs"}) {
    for (const fs::path& file : files_in(store.path() / folder)) files.push_back(file);
  }
  ASSERT_EQ(files.size(), 6);
  for (const fs::path& file : files) {
    for_each_injury(file, 1, [&] {
      bool refused = false;
      for (const auto& [ref, expected] : {std::pair{"m:first", &older}, {"m", &newer}}) {
        try {
          EXPECT_TRUE(same(store.open(ref, {.verify = true}).tree(), *expected));
        } catch (const CorruptError& error) {
          EXPECT_TRUE(mentions(error.what(), file.filename()));
          refused = true;
        }
      }
      const VerifyReport report = store.verify();
      // A segment's padding means nothing, and readers do without its table.
      if (refused || file.extension() != ".seg") {
        EXPECT_TRUE(refused && !report.ok());
      }
    });
  }
}

TEST_F(Damaged, GcDeletesNothingWhileARefOrManifestIsUnreadable) {
  store.save("dead", newer);
  store.remove("dead", true);
  const Version version = store.save("m", older);
  const auto files = [&] {
    return std::pair(files_in(store.path() / "arena"), files_in(store.path() / "manifests"));
  };
  const auto before = files();
  std::vector<fs::path> victims = files_in(store.path() / "refs");
  victims.push_back(store.path() / "manifests" / version.id);
  for (const fs::path& victim : victims)
    for_each_injury(victim, 7, [&] { EXPECT_THROW(store.gc(), CorruptError); });

  fs::rename(store.path() / "refs", directory / "refs");
  EXPECT_TRUE(mentions(message_of<CorruptError>([&] { store.gc(); }), "refs' is missing"));
  EXPECT_EQ(files(), before);
}

TEST_F(Damaged, AGoodCopyAndGcHealOlderVersionsWhateverBecameOfTheSegment) {
  const std::vector<std::function<void(const fs::path&)>> injuries = {
      [&](const fs::path&) { rot(store, "m:v1", "1"); },
      [](const fs::path& segment) { flip_byte(segment, 3); },
      [](const fs::path& segment) { fs::resize_file(segment, 70); },
      [](const fs::path& segment) { fs::remove(segment); }};
  for (const auto& [size, direct] :
       {std::pair{std::int64_t{100}, false}, {100, true}, {2 * chunk + 9, false}, {2 * chunk + 9, true}}) {
    for (const auto& injure : injuries) {
      fs::remove_all(store.path());
      store.save("m", model_of({1}, size));
      store.save("m", model_of({1, 2}, size));
      injure(store.open("m:v1").locate("1")->path);
      const VerifyReport report = store.verify();
      ASSERT_EQ(report.damaged.size(), 1);
      EXPECT_EQ(report.damaged[0].tensor, "1");
      EXPECT_EQ(report.damaged[0].versions, (Names{"m:v1", "m:v2"}));
      EXPECT_EQ(store.gc().healed_chunks, 0);

      EXPECT_GT(store.save("good", model_of({3, 1}, size), {}, {.direct = direct}).bytes_added, size);
      const std::uint64_t estimate = store.gc({.dry_run = true}).healed_chunks;
      EXPECT_GT(estimate, 0);
      EXPECT_EQ(store.gc().healed_chunks, estimate);
      store.remove("good", true);
      store.gc();
      EXPECT_TRUE(store.verify().ok());
      EXPECT_TRUE(same(store.load("m:v2"), model_of({1, 2}, size)));
      EXPECT_EQ(litter_in(store), Names());
    }
  }
}

TEST_F(Damaged, SavingAModelAgainRestoresItsManifest) {
  const Version version = store.save("m", older);
  fs::remove(store.path() / "manifests" / version.id);
  EXPECT_TRUE(mentions(message_of<CorruptError>([&] { store.load("m"); }), "is missing"));
  store.save("other", older);
  EXPECT_TRUE(same(store.load("m", {.verify = true}), older));
}

TEST_F(Damaged, GcRewritesASegmentWhoseTableIsDamaged) {
  store.save("m", older);
  const fs::path segment = files_in(store.path() / "arena").at(0);
  flip_byte(segment, fs::file_size(segment) - 1);
  EXPECT_FALSE(store.verify().ok());
  EXPECT_EQ(store.gc().repacked_segments, 1);
  EXPECT_TRUE(store.verify().ok());
}

TEST_F(Damaged, NeitherGcNorCopyNorExportPassesDamageOffAsSound) {
  store.save("m", model_of({1, 2, 3, 4, 5}));
  store.save("m", model_of({1, 2}));
  store.prune("m", 1);
  rot(store, "m", "1");
  store.gc();
  EXPECT_TRUE(mentions(warnings.at(0), "damaged"));
  EXPECT_THROW(store.load("m", {.verify = true}), CorruptError);
  EXPECT_TRUE(same(store.load("m", {.verify = true}, {"2"}), model_of({2})));
  const Store other(directory / "other");
  EXPECT_THROW(store.copy({"m"}, other), CorruptError);
  EXPECT_EQ(other.names(), Names());
  EXPECT_THROW(store.export_model("m", directory / "out.mstore"), CorruptError);
  EXPECT_THROW(store.export_model("m", directory / "out.safetensors"), CorruptError);
}

TEST_F(Damaged, ALostStaleOrGarbledIndexIsRebuiltUnasked) {
  const fs::path index = store.path() / "index.db";
  store.save("m", older);
  const std::string stale = read_file(index);
  store.save("m", newer);
  const std::vector<std::function<void()>> injuries = {
      [&] { fs::remove(index); },
      [&] { write_file(index, ""); },
      [&] { write_file(index, stale); },
      [&] { write_file(index, stale.substr(0, 5000)); },
      [&] { write_file(index, stale.substr(0, 4096) + std::string(stale.size() - 4096, 'x')); },
      [&] { write_file(index, std::string(20000, 'x')); },
      [&] { fs::remove(index), fs::create_directories(index / "in the way"); }};
  for (std::size_t i = 0; i < injuries.size(); ++i) {
    injuries[i]();
    EXPECT_EQ(store.save("again", model_of({3, 2, 1}, 100)).bytes_added, 0) << "injury " << i;
  }
}

TEST_F(Damaged, NoByteOfTheIndexCanSpoilASave) {
  const fs::path index = store.path() / "index.db";
  store.save("m", older);
  const std::string sound = read_file(index);
  for (std::size_t position = 0; position < sound.size(); ++position) {
    // SQLite's pages are mostly unused zeros.
    if (effort(0, 1) == 0 && (sound[position] == 0 || position % 3 != 0)) continue;
    write_file(index, sound);
    flip_byte(index, position);
    ASSERT_TRUE(same(store.load(store.save("m", older)), older)) << position;
  }
  EXPECT_TRUE(store.verify().ok());
}

TEST_F(Damaged, AFileCutShortWhileOpenIsAnErrorInCopyMode) {
  const fs::path path = directory / "model.mstore";
  save_file(model_of({1}, 100'000), path);
  const Model model = open_file(path, {Mode::copy});
  fs::resize_file(path, 5000);
  EXPECT_TRUE(mentions(message_of<CorruptError>([&] { model.get("1"); }), "cut short"));
}

using FullDisk = Scratch;

TEST_F(FullDisk, GcFreesWhatNeedsNoSpaceAndSaysWhatIsLeft) {
  store.save("dead", model_of({7}, 50'000));
  store.remove("dead", true);
  store.save("m", model_of({1, 2, 3}));
  store.save("m", model_of({1}));
  store.prune("m", 1);
  {
    SimulatedDisk disk(directory);
    disk.decide = [](const Call& call) { return call.kind == "write" ? ENOSPC : 0; };
    const GcReport report = store.gc();
    EXPECT_GT(report.freed_bytes, 50'000);
    EXPECT_EQ(report.dead_bytes, 2000);
    EXPECT_TRUE(mentions(warnings.at(0), "the disk is full"));
    EXPECT_EQ(litter_in(store), Names());
  }
  EXPECT_EQ(store.gc().dead_bytes, 0);
  EXPECT_TRUE(same(store.load("m", {.verify = true}), model_of({1})));
}

/// Spelled out here byte by byte, so that a change to the library's own struct cannot go unnoticed.
class FileHeader : public Scratch {
 protected:
  static std::string little_endian(std::uint64_t value, int bytes) {
    std::string out;
    for (int i = 0; i < bytes; ++i) out += static_cast<char>(value >> (8 * i));
    return out;
  }
  static std::string hash(const std::string& bytes) {
    const Digest digest = Digest::of(bytes_of(bytes));
    return little_endian(digest.low, 8) + little_endian(digest.high, 8);
  }
  static std::string sealed(const std::string& fields) { return fields + hash(fields).substr(0, 8); }

  static void set_version(const fs::path& path, unsigned version, unsigned features) {
    const std::string old = read_file(path);
    write_file(path, sealed(old.substr(0, 8) + little_endian(version, 4) + little_endian(features, 4) +
                            old.substr(16, 40)) +
                         old.substr(64));
  }
};

TEST_F(FileHeader, IsAsSpecified) {
  save_file(Dict{{"x", TensorView::of<std::uint16_t>({0x0102, 0x0304}, {2})}}, directory / "a.mstore");
  const std::string file = read_file(directory / "a.mstore");
  const std::string table = file.substr(72);
  EXPECT_EQ(file.substr(0, 64),
            sealed("\x89MSTFILE" + little_endian(1, 4) + little_endian(0, 4) + little_endian(72, 8) +
                   little_endian(table.size(), 8) + hash(hash(table)) + little_endian(0, 8)));
  EXPECT_EQ(file.substr(64, 8), std::string("\2\1\4\3\0\0\0\0", 8));

  // XXH3-128 of no bytes, as xxHash publishes it.
  const std::string empty_hash = little_endian(0x6001c324468d497f, 8) + little_endian(0x99aa06d3014798d8, 8);
  store.save("m", Dict());
  EXPECT_EQ(read_file(store.path() / "format"),
            sealed("\x89MSTSTOR" + little_endian(1, 4) + little_endian(0, 4) + little_endian(64, 8) +
                   little_endian(0, 8) + empty_hash + little_endian(0, 8)));
}

TEST_F(FileHeader, ALaterVersionOrFeatureIsRefusedAndLeftAlone) {
  const fs::path path = directory / "a.mstore";
  save_file(model_of({1}), path);
  store.save("m", model_of({1}));
  for (const auto& [version, features] : {std::pair{2U, 0U}, {1U, 4U}}) {
    set_version(path, version, features);
    EXPECT_TRUE(mentions(message_of<UnsupportedError>([&] { open_file(path); }), "upgrade"));
    for (const fs::path& file :
         {store.path() / "format", files_in(store.path() / "refs").at(0),
          files_in(store.path() / "manifests").at(0), files_in(store.path() / "arena").at(0)}) {
      set_version(file, version, features);
      EXPECT_TRUE(mentions(message_of<UnsupportedError>([&] { store.load("m"); }), file.filename()));
      EXPECT_THROW(store.gc(), UnsupportedError);
      set_version(file, 1, 0);
      EXPECT_TRUE(store.verify().ok());
    }
  }
}

}  // namespace
}  // namespace mstore::test
