#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <numeric>

#include "mstore/mstore.hpp"
#include "transfer/delivery.hpp"
#include "transfer/shipment.hpp"

namespace mstore {
namespace {

constexpr std::int64_t floats_in_chunk = 1 << 19;

TensorView counting(std::int64_t length, float first = 1) {
  std::vector<float> values(static_cast<std::size_t>(length));
  std::iota(values.begin(), values.end(), first);
  return TensorView::of(std::move(values), {length});
}

TEST(Compact, LaysTensorsEndToEndAndKeepsTies) {
  const TensorView weight = counting(3);
  const Value tree = List{{weight, counting(2), weight}};
  const Value packed = compact(tree);
  const auto at = [&](std::int64_t i) { return packed[i].as<TensorView>(); };
  EXPECT_EQ(packed, tree);
  EXPECT_EQ(at(1).data(), at(0).data() + 12);
  EXPECT_EQ(at(2).data(), at(0).data());
  EXPECT_TRUE(at(0).buffer().shared);
}

TEST(ZerosLike, KeepsOverlapAndNegativeStrides) {
  const TensorView whole = counting(4);
  const Value zeros = zeros_like(List{{whole, TensorView(whole.buffer(), 12, DType::float32, {2}, {-2})}});
  zeros[std::int64_t{1}].as<TensorView>().elements<float>()(1) = 5;
  EXPECT_EQ(zeros[std::int64_t{0}], Value(TensorView::of<float>({0, 5, 0, 0}, {4})));
}

TEST(Quantize, RoundsHalvesUpwards) {
  const Composite small = quantize(TensorView::of<float>({1, -0.5, 0.5, 0.25, 0, -1}, {1, 6}));
  EXPECT_EQ(*small.parts.find("values"),
            Value(TensorView::of<std::int8_t>({127, -63, 64, 32, 0, -127}, {1, 6})));
  EXPECT_FLOAT_EQ(dequantize(small).elements<float>()(0, 1), -0.496063F);
}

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
    mstore::deliver(store, "m", [&](const std::string& part) {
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

TEST_F(Shipping, GivesTheSameModelWhereverItsSlicesEnd) {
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

TEST_F(Shipping, RefusesDamageInTransit) {
  const Shipment shipment(counting(100), nullptr);
  for (const std::string& victim : {std::string("manifest"), shipment.parcels().at(0)}) {
    for (const bool cut_short : {false, true}) {
      const auto supply = [&](const std::string& part) {
        std::string bytes(shipment.pack(part).view());
        if (part == victim && cut_short) bytes.pop_back();
        if (part == victim && !cut_short) bytes.back() ^= 1;
        return Bytes(bytes);
      };
      EXPECT_THROW(mstore::deliver(host("a"), "m", supply), CorruptError) << victim << " " << cut_short;
    }
  }
  EXPECT_TRUE(host("a").names().empty());
}

}  // namespace
}  // namespace mstore
