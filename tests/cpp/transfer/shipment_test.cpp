// What a shipment sends, and what a host then fetches of it.

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "support/support.hpp"
#include "transfer/delivery.hpp"
#include "transfer/shipment.hpp"

namespace mstore {
namespace {

constexpr std::int64_t floats_in_chunk = 1 << 19;

using test::counting;

class Shipping : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(::mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  Store host(const std::string& name) const { return Store(folder_ + "/" + name); }

  /// Returns the bytes of the new parcels.
  std::size_t send(const Shipment& shipment) {
    std::size_t bytes = 0;
    for (const std::string& name : shipment.parcels()) {
      if (!parcels_.contains(name)) bytes += (parcels_[name] = shipment.pack(name)).view().size();
    }
    return bytes;
  }

  /// Returns how many parcels it took.
  std::size_t deliver(const Shipment& shipment, const Store& store) {
    std::size_t fetched = 0;
    mstore::deliver(store, "m", shipment.id(), [&](const std::string& part) {
      if (part == "manifest") return shipment.pack(part);
      ++fetched;
      return parcels_.at(part);
    });
    return fetched;
  }

 private:
  std::string folder_ = testing::TempDir() + "shipping-XXXXXX";
  std::map<std::string, Bytes> parcels_;
};

TEST_F(Shipping, GivesTheSameModelWhereverItsChunksEnd) {
  for (const std::int64_t length : {8 * floats_in_chunk + 1, 9 * floats_in_chunk + 1, 17 * floats_in_chunk}) {
    const Value tree = List{{counting(3), counting(length),
                             TensorView::zeros(DType::float32, {floats_in_chunk + 1}), counting(0)}};
    const Shipment shipment(tree, nullptr);
    send(shipment);
    const Store store = host(std::to_string(length));
    deliver(shipment, store);
    EXPECT_EQ(store.resolve("m").id, shipment.id());
    EXPECT_EQ(store.load("m", {.verify = true}), tree);
  }
}

TEST_F(Shipping, FetchesOnlyWhatAStoreLacks) {
  const TensorView weights = counting(4 * floats_in_chunk);
  const Shipment first(weights, nullptr);
  send(first);
  deliver(first, host("warm"));
  weights.span<float>()[0] = -1;
  const Shipment second(weights, &first);
  EXPECT_EQ(send(second), 2U << 20);
  EXPECT_EQ(deliver(second, host("warm")), 1U);
  EXPECT_EQ(deliver(second, host("warm")), 0U);
  EXPECT_EQ(deliver(second, host("cold")), 2U);
  EXPECT_EQ(host("warm").load("m"), Value(weights));
}

TEST_F(Shipping, RetiresAParcelThatIsMostlyUnused) {
  const TensorView kept = counting(10);
  const Shipment first(List{{kept, counting(1000, 20)}}, nullptr);
  send(first);
  const Shipment second(List{{kept, counting(1000, 30)}}, &first);
  EXPECT_EQ(send(second), 4040U);
  EXPECT_EQ(second.parcels().size(), 1U);
}

}  // namespace
}  // namespace mstore
