// A catalog as bytes: what comes back, and what a receiver refuses.

#include "model/catalog.hpp"

#include "store/snapshot.hpp"
#include "support/support.hpp"
#include "transfer_generated.h"
#include "tree/decoder.hpp"

namespace mstore::test {
namespace {

class Catalogs : public Scratch {
 protected:
  Catalogs() {
    const TensorView flat = noise(1, 64);
    const Dict tree{{"b", flat},
                    {"a", List{{flat, TensorView(flat.buffer(), 8, DType::uint8, {8}), 7}}},
                    {"long", chunks_of({2, 0}, 9)}};
    store.save("m", tree, {{{"step", 3}}, {{"note.txt", Bytes("hello")}}});
    model = open_snapshot(StoreDirectory(store.path()), "m", false).model;
  }

  const Catalog& original() const { return model->manifest().catalog(); }

  /// Why the original is refused after `change`.
  std::string refusal_after(const std::function<void(fb::Catalog&)>& change) const {
    std::string bytes = original().encode();
    change(*flatbuffers::GetMutableRoot<fb::Catalog>(bytes.data()));
    return message_of<CorruptError>([&] { Catalog::decode(bytes, "the wire"); });
  }

  std::shared_ptr<const StoredModel> model;
};

TEST_F(Catalogs, ComeBackFromTheirBytesWhereverThoseLie) {
  const std::string shifted = "x" + original().encode();
  const Catalog back = Catalog::decode(std::string_view(shifted).substr(1), "the wire");
  EXPECT_EQ(back.id.hex(), store.resolve("m").id);
  EXPECT_EQ(back.description.names(), (Names{"b", "a/0", "a/1", "long"}));
  EXPECT_TRUE(same(decode_metadata(back.description), Dict{{"step", 3}}));
  EXPECT_EQ(back.encode(), original().encode());
  EXPECT_EQ(back.digests[2], zero_digest);
  EXPECT_EQ(zero_digest, Digest::of(std::vector<std::byte>(chunk)));
}

TEST_F(Catalogs, AWrongIdOrATableThatTheIdLeavesOutIsRefused) {
  EXPECT_TRUE(mentions(refusal_after([](fb::Catalog& catalog) { catalog.mutable_id()->mutate_low(1); }),
                       "do not give its id"));
  const std::vector<std::function<void(fb::Model&)>> forgeries = {
      [](fb::Model& forged) { forged.mutable_entries()->GetMutableObject(1)->mutate_name_length(2); },
      [](fb::Model& forged) { forged.mutable_sorted()->Mutate(0, forged.sorted()->Get(1)); },
      [](fb::Model& forged) { forged.mutable_tensors()->GetMutableObject(0)->mutate_tied(false); },
      [](fb::Model& forged) { forged.mutable_tensors()->GetMutableObject(0)->mutate_first_entry(1); },
      [](fb::Model& forged) { forged.mutable_storages()->GetMutableObject(0)->mutate_tensors(1); }};
  for (const auto& forge : forgeries) {
    EXPECT_TRUE(mentions(refusal_after([&](fb::Catalog& catalog) { forge(*catalog.mutable_model()); }),
                         "its tables disagree"));
  }
}

TEST_F(Catalogs, NoFlippedBitOrCutGivesAnotherModel) {
  const std::string sound = original().encode();
  std::size_t refused = 0;
  const auto try_decoding = [&](const std::string& bytes) {
    try {
      const Catalog decoded = Catalog::decode(bytes, "the wire");
      EXPECT_EQ(decoded.id, original().id);
      EXPECT_EQ(decoded.description.names(), original().description.names());
      EXPECT_EQ(decoded.description.find("a/1"), 2);
    } catch (const Error& error) {
      EXPECT_TRUE(mentions(error.what(), "the wire"));
      ++refused;
    }
  };
  for (std::size_t position = 0; position < sound.size(); ++position) {
    std::string flipped = sound;
    flipped[position] = static_cast<char>(flipped[position] ^ (1 << position % 8));
    try_decoding(flipped);
    try_decoding(sound.substr(0, position));
  }
  // The rest is padding.
  EXPECT_GT(refused, sound.size() * 18 / 10);
}

}  // namespace
}  // namespace mstore::test
