// Reading: typed access, the three modes, and how storages get their addresses.

#include <algorithm>
#include <fstream>
#include <set>

#include "os/mapping.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

constexpr std::array every_mode = {Mode::readonly, Mode::private_, Mode::copy};

/// The kernel's line for the mapping that holds an address.
std::string mapping_at(const std::byte* address) {
  const auto wanted = reinterpret_cast<std::uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::uint64_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (std::stoull(line, nullptr, 16) <= wanted && wanted < end) return line;
  }
  return "";
}

bool in_segment(const std::byte* address) {
  return mapping_at(address).find(".seg") != std::string::npos;
}

std::size_t open_descriptors() {
  return files_in("/proc/self/fd").size();
}

using Reading = Scratch;

TEST_F(Reading, TypedAccessFollowsStridesAndRefusesMisuse) {
  const TensorView matrix = TensorView::of<float>({1, 2, 3, 4, 5, 6}, {2, 3});
  store.save("m", Dict{{"w", matrix}, {"t", TensorView(matrix.buffer(), 0, DType::float32, {3, 2}, {1, 3})}});
  const Model model = store.open("m");
  const TensorView plain = model["w"];
  const TensorView transposed = model["t"];
  EXPECT_EQ(plain.span<const float>()[4], 5);
  EXPECT_EQ(transposed.elements<const float>()(2, 1), 6);
  EXPECT_EQ(transposed.data(), plain.data());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(plain.data()) % 64, 0);
  EXPECT_TRUE(model.info("t").compacted);
  EXPECT_THROW(plain.span<const double>(), ArgumentError);
  EXPECT_THROW(plain.span<float>(), ArgumentError);
  EXPECT_THROW(transposed.span<const float>(), ArgumentError);
  EXPECT_THROW(model["absent"], NotFoundError);
  EXPECT_EQ(transposed.clone().span<float>()[1], 4);
}

TEST_F(Reading, ViewsOutliveTheHandleTheVersionAndGc) {
  const Dict saved{{"small", noise(1, 100)}, {"stitched", chunks_of({2, 0, 2}, 77)}};
  for (const Mode mode : every_mode) {
    store.save("m", saved);
    const std::size_t descriptors = open_descriptors();
    const Value views = store.load("m", {mode});
    EXPECT_EQ(open_descriptors(), descriptors);
    const Model untouched = store.open("m", {mode});
    store.remove("m", true);
    store.gc();
    ASSERT_EQ(files_in(store.path() / "arena").size(), 0);
    EXPECT_TRUE(same(views, saved));
    EXPECT_TRUE(same(untouched.tree(), saved));
  }
}

TEST_F(Reading, AViewKeepsItsValuesWhenItsFileIsSavedOver) {
  const fs::path path = directory / "model.mstore";
  save_file(model_of({1}), path);
  const Value old = load_file(path);
  save_file(Dict{{"1", noise(2, 10)}, {"old", old}}, path);
  EXPECT_TRUE(same(old, model_of({1})));
  EXPECT_TRUE(same(load_file(path)["old"], model_of({1})));
}

TEST_F(Reading, EachModeMapsAsItSaysAndWritesStayInTheirHandle) {
  store.save("m", model_of({1}, 100'000));
  EXPECT_TRUE(mentions(mapping_at(store.open("m")["1"].data()), " r--s "));
  for (const Mode mode : {Mode::private_, Mode::copy}) {
    const Model model = store.open("m", {mode});
    EXPECT_EQ(in_segment(model["1"].data()), mode == Mode::private_);
    const std::uint8_t written = ++model["1"].span<std::uint8_t>()[50'000];
    model.evict();
    EXPECT_EQ(model["1"].span<std::uint8_t>()[50'000], written);
    EXPECT_TRUE(model.verify().ok());
    require_intact(store.load("m", {mode}));
    // The page is dirty, so its address in a mapping says nothing about its bytes.
    EXPECT_TRUE(same(store.load(store.save("changed", model.tree())), model.tree()));
  }
}

TEST_F(Reading, EqualStoragesShareTheDiskAndNeverAWrite) {
  for (const std::int64_t size : {std::int64_t{8}, std::int64_t{4097}, chunk, chunk + 1}) {
    const Dict equal{{"a", noise(1, size)},
                     {"b", noise(1, size)},
                     {"c", noise(1, size)},
                     {"d", noise(1, std::min(size, chunk))}};
    const Model model = store.open(store.save("m", equal), {Mode::private_});
    EXPECT_EQ(model.sizes().stored_bytes, size);
    for (const std::string& name : model.names()) {
      EXPECT_TRUE(same(model[name], *equal.find(name))) << size << name;
      EXPECT_EQ(in_segment(model[name].data()), size > 4096 || name == "a") << size << name;
      std::ranges::fill(model[name].span<std::uint8_t>().first(8), 0);
    }
  }
}

TEST_F(Reading, CopiesOfManyStoragesAreRightWhereverTheirBytesLie) {
  // More than one call takes, with padding between them; then long ones, and repeats that lie further back.
  List saved;
  for (int i = 0; i < 3000; ++i) saved.items.emplace_back(noise(i % 2500, 1 + i % 2500 % 300));
  for (const int seed : {1, 2, 1}) saved.items.emplace_back(noise(seed, chunk + 77));
  saved.items.emplace_back(chunks_of({3, 0, 4}, 5));
  EXPECT_TRUE(same(store.load(store.save("m", saved), {Mode::copy}), saved));
}

TEST_F(Reading, PastTheMappingBudgetStoragesAreCopied) {
  const Dict saved{
      {"a", noise(1, 9000)}, {"b", noise(1, 9000)}, {"c", noise(1, 9000)}, {"d", chunks_of({2, 2})}};
  const Model model = store.open(store.save("m", saved), {Mode::private_});
  EXPECT_TRUE(in_segment(model["a"].data()));
  const std::int64_t budget = os::set_mapping_budget(0);
  EXPECT_FALSE(in_segment(model["b"].data()));
  EXPECT_FALSE(in_segment(model["d"].data()));
  os::set_mapping_budget(budget);
  EXPECT_TRUE(same(model.tree(), saved));
  model["b"].span<std::uint8_t>()[0]++;
  EXPECT_TRUE(same(model["a"], model["c"]) && !same(model["a"], model["b"]));
}

TEST_F(Reading, TheMappingBudgetCountsTheZerosBetweenRunsAndIsGivenBack) {
  store.save("m", Dict{{"w", chunks_of({1, 0, 1, 0, 1, 0, 1})}});
  const std::int64_t budget = os::set_mapping_budget(12);
  for (int round = 0; round < 3; ++round) {
    const TensorView first = store.open("m")["w"];
    EXPECT_TRUE(in_segment(first.data()));
    EXPECT_FALSE(in_segment(store.open("m")["w"].data()));
  }
  os::set_mapping_budget(budget);
}

TEST_F(Reading, AStorageIsStitchedFromOldNewAndZeroChunks) {
  EXPECT_EQ(store.save("m", Dict{{"w", chunks_of({1, 2, 3}, 100)}}).bytes_added, 3 * chunk + 100);
  const TensorView changed = chunks_of({1, 4, 0, 3, 1}, 100);
  EXPECT_EQ(store.save("m", Dict{{"w", changed}}).bytes_added, chunk);
  EXPECT_EQ(store.open("m").sizes().saved_by_zeros, chunk);
  EXPECT_FALSE(store.open("m").locate("w"));
  for (const Mode mode : every_mode) EXPECT_TRUE(same(store.open("m", {mode, true})["w"], changed));

  const TensorView stitched = store.open("m", {Mode::private_})["w"];
  for (int i = 0; i < 6; ++i) EXPECT_EQ(in_segment(stitched.data() + i * chunk), i != 2) << i;
  const std::span<std::uint8_t> bytes = stitched.span<std::uint8_t>();
  ++bytes[0], ++bytes[2 * chunk];
  EXPECT_NE(bytes[0], bytes[4 * chunk]);
}

TEST_F(Reading, ZerosTakeNoSpace) {
  const fs::path path = directory / "zeros.mstore";
  const Dict zeros{{"a", TensorView::zeros(DType::float32, {4, chunk})}, {"b", chunks_of({0})}};
  save_file(zeros, path);
  EXPECT_LT(fs::file_size(path), 2000);
  EXPECT_EQ(store.save("m", zeros).bytes_added, 0);
  for (const Mode mode : every_mode) EXPECT_TRUE(same(load_file(path, {mode, true}), zeros));
}

TEST_F(Reading, AChunkThatCannotBeMappedIsStoredAgainForALongerStorage) {
  store.save("small", Dict{{"pad", noise(7, 10)}, {"tail", chunks_of({}, 5000)}});
  const Dict longer{{"w", chunks_of({1}, 5000)}};
  EXPECT_EQ(store.save("long", longer).bytes_added, chunk + 5000);
  store.gc();
  EXPECT_TRUE(same(store.load("long", {.verify = true}), longer));
  EXPECT_EQ(store.open("small").locate("tail")->path, store.open("long").locate("w")->path);
}

}  // namespace
}  // namespace mstore::test
