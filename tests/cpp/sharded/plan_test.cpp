// Who stores what, worked out for large models with no bytes behind them.

#include <algorithm>
#include <iostream>
#include <numeric>

#include "arena/budget.hpp"
#include "sharded/orders.hpp"
#include "support/support.hpp"

namespace mstore::sharded {
namespace {

/// As FSDP cuts it: equal shards, of which the last may be short or empty.
Sharding cut_evenly(const Dims& shape, std::uint32_t ranks, std::size_t axis = 0) {
  Sharding sharding{DType::float32, 4 * element_count(shape)};
  const std::int64_t step = (shape[axis] + ranks - 1) / ranks;
  Dims offsets(shape.size());
  Dims lengths = shape;
  for (std::uint32_t rank = 0; offsets[axis] < shape[axis]; ++rank, offsets[axis] += step) {
    lengths[axis] = std::min(step, shape[axis] - offsets[axis]);
    sharding.add({rank, 0}, Box::numbers_for("", DType::float32, shape, offsets, lengths));
  }
  return sharding;
}

/// The float32 weights of Llama 3 8B, and Adam's two moments.
std::vector<Sharding> eight_billion(std::uint32_t ranks) {
  std::vector<Sharding> storages(3 * 2, cut_evenly({128256, 4096}, ranks));
  for (const auto& [count, shape] : std::vector<std::pair<std::size_t, Dims>>{
           {65, {4096}}, {64, {4096, 4096}}, {64, {1024, 4096}}, {64, {14336, 4096}}, {32, {4096, 14336}}})
    storages.insert(storages.end(), 3 * count, cut_evenly(shape, ranks));
  return storages;
}

/// What comes of some orders.
struct Forecast {
  Forecast(std::span<const Sharding> storages, std::uint32_t ranks, bool in_store) {
    for (const Sharding& storage : storages) bytes += storage.size;
    const Shares shares =
        Shares::deal(storages, ranks, in_store ? Allowance::of_store(bytes, Environment()) : Allowance());
    const std::vector<Orders> all = draw_up_orders(storages, shares, ranks);
    std::vector<ChunkShape> shapes(shares.chunks.size());
    Placement places(shapes.size());
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      const Orders& orders = all[rank];
      stored.push_back(orders.bytes_to_store());
      writers += orders.chunks.empty() ? 0 : 1;
      follow_rounds(orders, rank);
      WireWriter message;
      orders.encode(message);
      table_bytes += message.take().size();
      Location end;
      for (std::size_t i = 0; i < orders.chunks.size(); ++i) {
        if (end.zero() || end.offset >= Environment().segment_size) end = {Digest::random(), 64};
        const ChunkShape& shape = shapes[orders.numbers[i]] = orders.chunks[i].shape;
        end.offset = round_up(end.offset, alignment_for_new(shape, false));
        places[orders.numbers[i]] = end;
        end.offset += shape.length();
      }
    }
    spread = budget::Spread::of(shapes, places, Environment());
  }

  void follow_rounds(const Orders& orders, std::uint32_t rank) {
    auto send = orders.sends.begin();
    auto chunk = orders.chunks.begin();
    auto piece = orders.pieces.begin();
    received.push_back(0);
    for (const Orders::Round& round : orders.rounds) {
      std::uint64_t out = 0;
      std::uint64_t in = 0;
      for (const auto end = send + round.sends; send != end; ++send) out += send->length;
      for (const auto end = chunk + round.chunks; chunk != end; ++chunk) {
        for (const auto last = piece + chunk->pieces; piece != last; ++piece)
          in += piece->rank != rank ? piece->length : 0;
      }
      in_transit = std::max({in_transit, in, out});
      moved += out;
      received.back() += in;
    }
  }

  std::uint64_t bytes = 0;
  std::uint64_t moved = 0;
  std::uint64_t in_transit = 0;
  /// Of all the orders, which the coordinator draws up.
  std::uint64_t table_bytes = 0;
  std::size_t writers = 0;
  /// By rank.
  std::vector<std::uint64_t> stored;
  std::vector<std::uint64_t> received;
  budget::Spread spread;
};

struct Expected {
  std::uint32_t ranks;
  bool in_store;
  std::size_t writers;
  std::uint64_t percent_moved;
};

void check_eight_billion(const Expected& expected) {
  const Forecast forecast(eight_billion(expected.ranks), expected.ranks, expected.in_store);
  const std::uint64_t busiest = std::ranges::max(forecast.stored);
  const std::uint64_t percent_moved = (200 * forecast.moved / forecast.bytes + 1) / 2;
  std::cout << expected.ranks << " ranks to a " << (expected.in_store ? "store: " : "remote: ")
            << forecast.writers << " write; the coordinator " << (forecast.stored[0] >> 20)
            << " MiB, the busiest " << (busiest >> 20) << " of " << (forecast.bytes >> 20) << "; "
            << percent_moved << "% moved; " << forecast.spread.segments << " segments, "
            << forecast.spread.run_breaks << " breaks; " << (forecast.table_bytes >> 20)
            << " MiB of orders\n";
  EXPECT_EQ(forecast.bytes, 12 * 8'030'261'248U);
  EXPECT_EQ(forecast.writers, expected.writers);
  EXPECT_EQ(percent_moved, expected.percent_moved);
  EXPECT_LE(busiest, forecast.bytes / forecast.writers * 11 / 10);
  EXPECT_LE(forecast.table_bytes, forecast.bytes / 2000);
  EXPECT_LE(forecast.in_transit, Orders::most_in_transit);
  EXPECT_TRUE(!expected.in_store || forecast.spread.within_budgets());
}

// docs/training.md gives these figures.
TEST(ShardPlan, EightBillionParametersStayWithinAStoresBudgets) {
  check_eight_billion({8, true, 8, 10});
  check_eight_billion({64, true, 64, 77});
  check_eight_billion({512, true, 85, 97});
}

TEST(ShardPlan, EveryRankUploadsItsShareOfEightBillionParameters) {
  check_eight_billion({8, false, 8, 0});
  check_eight_billion({64, false, 64, 21});
  check_eight_billion({512, false, 512, 73});
}

TEST(ShardPlan, TheCoordinatorTakesOnlyItsShareOfTheSeams) {
  for (const std::int64_t rows : {100, 875, 1024, 4096}) {
    const Forecast forecast(std::vector(60, cut_evenly({rows, 1024}, 3)), 3, true);
    EXPECT_LE(forecast.received[0], forecast.bytes / 6) << rows;
    EXPECT_LE(std::ranges::max(forecast.stored), forecast.bytes * 2 / 5) << rows;
  }
}

TEST(ShardPlan, TwoRanksHardlyWaitForEachOther) {
  // To even out the work, one rank takes whole tensors, and can receive too few of those to fill a round.
  const std::vector storages(300, cut_evenly({1747, 512}, 2));
  const std::vector<Orders> orders = draw_up_orders(storages, Shares::deal(storages, 2, {}), 2);
  ASSERT_EQ(orders[0].rounds.size(), orders[1].rounds.size());
  std::vector<std::uint64_t> busiest(orders[0].rounds.size());
  for (const Orders& own : orders) {
    auto chunk = own.chunks.begin();
    for (std::size_t i = 0; i < busiest.size(); ++i) {
      std::uint64_t stored = 0;
      for (const auto end = chunk + own.rounds[i].chunks; chunk != end; ++chunk)
        stored += chunk->shape.length();
      busiest[i] = std::max(busiest[i], stored);
    }
  }
  EXPECT_LE(std::reduce(busiest.begin(), busiest.end()), 300 * storages[0].size * 52 / 100);
}

TEST(ShardPlan, ColumnsAreSharedOutInLongRuns) {
  const Forecast forecast(std::vector{cut_evenly({1 << 16, 4096}, 4, 1)}, 4, true);
  EXPECT_LE(std::ranges::max(forecast.stored), forecast.bytes * 3 / 10);
  EXPECT_LT(forecast.spread.run_breaks, 32U);
  EXPECT_LE(forecast.in_transit, Orders::most_in_transit);
}

TEST(ShardPlan, ABoxKnowsWhereEachOfItsBytesLies) {
  for (const Dims& numbers :
       {Dims{3, 4, 5, 1, 1, 2, 2, 2, 3}, Dims{3, 4, 5, 0, 1, 0, 3, 2, 5}, Dims{9, 2, 7}}) {
    const Box box(numbers);
    std::vector<std::uint64_t> inside;
    for (std::uint64_t position = 0; position <= element_count(box.whole()); ++position) {
      ASSERT_EQ(box.before(position), inside.size());
      bool is_inside = position < element_count(box.whole());
      auto rest = static_cast<std::int64_t>(position);
      for (std::size_t i = box.whole().size(); i-- > 0; rest /= box.whole()[i]) {
        const std::int64_t index = rest % box.whole()[i] - box.offsets()[i];
        is_inside &= index >= 0 && index < box.lengths()[i];
      }
      if (is_inside) inside.push_back(position);
    }
    std::vector<std::uint64_t> visited;
    box.for_each_run(0, box.size(), [&](std::uint64_t, std::uint64_t position, std::uint64_t length) {
      for (std::uint64_t i = 0; i < length; ++i) visited.push_back(position + i);
    });
    EXPECT_EQ(visited, inside);
  }
}

}  // namespace
}  // namespace mstore::sharded
