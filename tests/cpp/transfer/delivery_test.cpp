// Shipments, with a supply that counts what it is asked for.

#include "transfer/delivery.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "support/support.hpp"
#include "transfer/shipment.hpp"

namespace mstore::test {
namespace {

using Delivering = Scratch;

TEST_F(Delivering, EachParcelIsAskedForOnceHoweverTheModelGoesBackAndForth) {
  // Three parcels, then the same chunks again, taken from each parcel in turn.
  std::vector<std::uint64_t> seeds(26);
  std::iota(seeds.begin(), seeds.end(), 1);
  const Shipment first(Dict{{"w", chunks_of(seeds)}}, nullptr);
  for (std::uint64_t i = 0; i < seeds.size(); ++i) seeds[i] = 1 + i * 11 % seeds.size();
  const Dict tree{{"w", chunks_of(seeds)}, {"new", noise(99, 100)}};
  const Shipment second(tree, &first);

  const Names old = first.parcels();
  std::multiset<std::string> asked;
  deliver(store, "m", second.id(), [&](const std::string& part) {
    asked.insert(part);
    return (std::ranges::count(old, part) > 0 ? first : second).pack(part);
  });
  EXPECT_EQ(second.parcels().size(), 4);
  EXPECT_EQ(asked.size(), 5);
  EXPECT_EQ(std::set(asked.begin(), asked.end()).size(), 5);
  EXPECT_TRUE(same(store.load("m", {.verify = true}), tree));
}

TEST_F(Delivering, AnotherModelThanWasAskedForIsRefused) {
  const Shipment wanted(model_of({1}), nullptr);
  const Shipment sent(model_of({2}), nullptr);
  const std::string refusal = message_of<CorruptError>(
      [&] { deliver(store, "m", wanted.id(), [&](const std::string& part) { return sent.pack(part); }); });
  EXPECT_TRUE(mentions(refusal, sent.id()));
  EXPECT_EQ(store.names(), Names());
}

TEST_F(Delivering, APartThatIsFlippedOrCutAnywhereIsRefused) {
  const Shipment shipment(model_of({1, 2}, 20), nullptr);
  for (const std::string& victim : {std::string("manifest"), shipment.parcels().at(0)}) {
    const std::string sound(shipment.pack(victim).view());
    for (std::size_t position = 0; position < sound.size(); ++position) {
      std::string flipped = sound;
      flipped[position] ^= 1;
      for (const std::string& harmed : {flipped, sound.substr(0, position)}) {
        const Supply supply = [&](const std::string& part) {
          return part == victim ? Bytes(harmed) : shipment.pack(part);
        };
        ASSERT_TRUE(mentions(message_of<CorruptError>([&] { deliver(store, "m", shipment.id(), supply); }),
                             "on arrival"));
      }
    }
  }
  EXPECT_EQ(store.names(), Names());
  EXPECT_EQ(litter_in(store), Names());
}

}  // namespace
}  // namespace mstore::test
