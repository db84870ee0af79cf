#include <gtest/gtest.h>

#include "support/support.hpp"

namespace mstore {
namespace {

using test::counting;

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

}  // namespace
}  // namespace mstore
