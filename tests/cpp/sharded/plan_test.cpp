// Who stores what, worked out for large models with no bytes behind them.

#include <algorithm>
#include <iostream>
#include <numeric>
#include <thread>

#include "arena/budget.hpp"
#include "sharded/orders.hpp"
#include "sharded/save.hpp"
#include "sharded/shares.hpp"
#include "sharded/thread_link.hpp"

namespace mstore::sharded {
namespace {

/// The float32 weights of Llama 3 8B, which has 32 layers, and Adam's two moments.
std::vector<Dims> llama(std::size_t layers) {
  std::vector<Dims> shapes(3 * 2, {128256, 4096});
  shapes.insert(shapes.end(), 3, {4096});
  for (const auto& [count, shape] : std::vector<std::pair<std::size_t, Dims>>{
           {2, {4096}}, {2, {4096, 4096}}, {2, {1024, 4096}}, {2, {14336, 4096}}, {1, {4096, 14336}}})
    shapes.insert(shapes.end(), 3 * count * layers, shape);
  return shapes;
}

/// A rank's offsets and lengths, as FSDP cuts: equal shards, of which the last may be short or empty.
std::pair<Dims, Dims> cut_evenly(const Dims& shape, std::uint32_t rank, std::uint32_t ranks,
                                 std::size_t axis) {
  const std::int64_t step = (shape[axis] + ranks - 1) / ranks;
  Dims offsets(shape.size());
  Dims lengths = shape;
  offsets[axis] = std::min(rank * step, shape[axis]);
  lengths[axis] = std::min(step, shape[axis] - offsets[axis]);
  return {offsets, lengths};
}

Plan plan_for(std::span<const Dims> shapes, std::uint32_t ranks, bool in_store, std::size_t axis = 0) {
  Plan plan;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    if (i == 0 || shapes[i] != shapes[i - 1]) {
      ShardLists lists;
      ShardLists::Id list = ShardLists::empty;
      for (std::uint32_t rank = 0; rank < ranks; ++rank) {
        const auto [offsets, lengths] = cut_evenly(shapes[i], rank, ranks, axis);
        if (lengths[axis] == 0) break;
        list = lists.join(
            list, lists.single(rank, Box::numbers_for("", DType::float32, shapes[i], offsets, lengths)));
      }
      plan.shardings.push_back(lists.sharding(list, "", 4 * element_count(shapes[i])));
    }
    plan.storages.push_back({"", DType::float32, static_cast<std::uint32_t>(plan.shardings.size() - 1)});
  }
  if (in_store) plan.allowance = Allowance::of_store(plan.bytes(), Environment());
  return plan;
}

/// What comes of a plan.
struct Forecast {
  Forecast(const Plan& plan, std::uint32_t ranks) : bytes(plan.bytes()), stored(ranks), received(ranks) {
    std::vector<ChunkShape> shapes;
    Placement places;
    std::vector<Location> ends(ranks);
    for (const Share& share : deal_shares(plan, ranks)) {
      const Sharding& sharding = plan.sharding_of(share.storage);
      for (std::uint32_t index = share.first; index < share.end; ++index) {
        const ChunkShape& shape = shapes.emplace_back(ChunkShape{sharding.size(), index});
        stored[share.owner] += shape.length();
        received[share.owner] += shape.length() - sharding.bytes_held(index, share.owner);
        Location& end = ends[share.owner];
        if (end.zero() || end.offset >= Environment().segment_size) end = {Digest::random(), 64};
        end.offset = round_up(end.offset, alignment_for_new(shape, false));
        places.push_back(end);
        end.offset += shape.length();
      }
    }
    spread = budget::Spread::of(shapes, places, Environment());
  }

  std::uint64_t bytes;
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
  const Forecast forecast(plan_for(llama(32), expected.ranks, expected.in_store), expected.ranks);
  const std::uint64_t busiest = std::ranges::max(forecast.stored);
  const std::uint64_t moved = std::reduce(forecast.received.begin(), forecast.received.end());
  const std::uint64_t percent_moved = (200 * moved / forecast.bytes + 1) / 2;
  const auto writers = expected.ranks - static_cast<std::size_t>(std::ranges::count(forecast.stored, 0U));
  std::cout << expected.ranks << " ranks to a " << (expected.in_store ? "store: " : "remote: ") << writers
            << " write; the coordinator " << (forecast.stored[0] >> 20) << " MiB, the busiest "
            << (busiest >> 20) << " of " << (forecast.bytes >> 20) << "; " << percent_moved << "% moved; "
            << forecast.spread.segments << " segments, " << forecast.spread.run_breaks << " breaks\n";
  EXPECT_EQ(forecast.bytes, 12 * 8'030'261'248U);
  EXPECT_EQ(writers, expected.writers);
  EXPECT_EQ(percent_moved, expected.percent_moved);
  EXPECT_LE(busiest, forecast.bytes / writers * 11 / 10);
  EXPECT_TRUE(!expected.in_store || forecast.spread.within_budgets());
}

// docs/training.md gives these figures.
TEST(ShardPlan, EightBillionParametersStayWithinAStoresBudgets) {
  check_eight_billion({8, true, 8, 10});
  check_eight_billion({64, true, 64, 78});
  check_eight_billion({512, true, 85, 98});
}

TEST(ShardPlan, EveryRankUploadsItsShareOfEightBillionParameters) {
  check_eight_billion({8, false, 8, 0});
  check_eight_billion({64, false, 64, 21});
  check_eight_billion({512, false, 512, 73});
}

struct Unread final : ByteReader {
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override { ADD_FAILURE(); }
};

/// The bytes that pass through the coordinator until every rank has its orders.
std::uint64_t planning_traffic(const Store& store, std::span<const Dims> shapes, std::uint32_t ranks) {
  test::Switchboard board(ranks);
  std::uint64_t traffic = 0;
  std::vector<std::jthread> threads;
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      // The target is opened only after the planning, and the save ends there.
      Request request{.name = "m", .options = {.expect = Version{.number = 1}}};
      for (const Dims& shape : shapes) {
        const auto [offsets, lengths] = cut_evenly(shape, rank, ranks, 0);
        request.holdings.push_back({{"model", cat("layers.self_attn.weight.", request.holdings.size())},
                                    TensorView::deferred(DType::float32, lengths, std::make_shared<Unread>()),
                                    Holding::Position{shape, offsets}});
      }
      test::ThreadLink link(board, rank, ranks);
      EXPECT_THROW(save(link, *store_target(store.path()), request), ConflictError);
      if (rank == 0) traffic = link.traffic;
    });
  }
  threads.clear();
  return traffic;
}

using Planning = test::Scratch;

TEST_F(Planning, WhatALayerCostsTheCoordinatorGrowsWithTheLogarithmOfTheRanks) {
  const auto cost_of_a_layer = [&](std::uint32_t ranks) {
    return planning_traffic(store, llama(2), ranks) - planning_traffic(store, llama(1), ranks);
  };
  EXPECT_EQ(cost_of_a_layer(16), 4 * cost_of_a_layer(2));
}

// docs/training.md gives these figures.
TEST_F(Planning, TheCoordinatorPlansEightBillionParametersInAFewMegabytes) {
  for (const auto& [ranks, most_kib] : {std::pair{8U, 900U}, {64U, 1900U}, {512U, 4200U}}) {
    if (ranks > test::effort(8, 512)) break;
    const std::uint64_t kib = planning_traffic(store, llama(32), ranks) >> 10;
    std::cout << ranks << " ranks: " << kib << " KiB through the coordinator\n";
    EXPECT_LE(kib, most_kib);
  }
}

TEST(ShardPlan, TheCoordinatorTakesOnlyItsShareOfTheSeams) {
  for (const std::int64_t rows : {100, 875, 1024, 4096}) {
    const Forecast forecast(plan_for(std::vector(60, Dims{rows, 1024}), 3, true), 3);
    EXPECT_LE(forecast.received[0], forecast.bytes / 6) << rows;
    EXPECT_LE(std::ranges::max(forecast.stored), forecast.bytes * 2 / 5) << rows;
  }
}

TEST(ShardPlan, TwoRanksHardlyWaitForEachOther) {
  // To even out the work, one rank takes whole tensors, and can receive too few of those to fill a round.
  const Plan plan = plan_for(std::vector(300, Dims{1747, 512}), 2, false);
  const ShardFinder nothing = [](const Plan::Storage&, DimsView) { return nullptr; };
  const std::vector orders{draw_up_orders(plan, 0, 2, nothing), draw_up_orders(plan, 1, 2, nothing)};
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
  EXPECT_LE(std::reduce(busiest.begin(), busiest.end()), plan.bytes() * 52 / 100);
}

TEST(ShardPlan, ColumnsAreSharedOutInLongRuns) {
  const Forecast forecast(plan_for(std::vector(1, Dims{1 << 16, 4096}), 4, true, 1), 4);
  EXPECT_LE(std::ranges::max(forecast.stored), forecast.bytes * 3 / 10);
  EXPECT_LT(forecast.spread.run_breaks, 32U);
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
