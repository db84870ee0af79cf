#include "formats/io/unmapped_file.hpp"

#include <random>

#include "formats/io/input.hpp"
#include "os/mapping.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

class UnmappedInput : public Scratch {
 protected:
  UnmappedInput() { write_file(path, content); }

  const TensorView values = noise(1, (3 << 20) + 5);
  const std::string_view content = text_of({values.data(), values.nbytes()});
  const fs::path path = directory / "file";
  std::mt19937_64 random{1};
};

TEST_F(UnmappedInput, UnreadBytesCannotPassForZeros) {
  const InputFile input(os::File::open(path));
  input.bytes().read();
  EXPECT_FALSE(os::populate({input.bytes().begin_address(), 1}));
  EXPECT_FALSE(os::populate({input.bytes().end_address() - 1, 1}));
}

TEST_F(UnmappedInput, WhatWasReadStaysValidWhateverIsReadNext) {
  const InputFile input(os::File::open(path));
  std::vector<std::pair<std::string_view, std::string_view>> reads;
  for (int i = 0; i < 2000; ++i) {
    const std::uint64_t offset = content.size() - random() % 300'000;
    const std::uint64_t length = random() % (i % 10 == 0 ? 20'000 : 20);
    reads.emplace_back(input.bytes().substr(offset, length).read(), content.substr(offset, length));
  }
  for (const auto& [found, expected] : reads) ASSERT_TRUE(found == expected);
}

TEST_F(UnmappedInput, AnyPartOfAnyViewReadsAsInMemory) {
  const InputFile input(os::File::open(path));
  const Dims steps = {0, 1, 2, 7, 1500, 30'011, -1, -3, -20'000};
  for (int round = 0; round < 500; ++round) {
    Dims shape(random() % 5);
    Dims strides(shape.size());
    for (std::int64_t& length : shape) length = 1 + static_cast<std::int64_t>(random() % 13);
    for (std::int64_t& stride : strides) stride = steps[random() % steps.size()];
    const Extent extent = *checked_extent(DType::uint16, shape, strides);
    const std::uint64_t start = static_cast<std::uint64_t>(-extent.low) + random() % 99;
    const TensorView in_file(input.buffer(input.bytes()), start, DType::uint16, shape, strides);
    const TensorView in_memory(values.buffer(), start, DType::uint16, shape, strides);
    const std::uint64_t first = round % 2 == 0 ? 0 : random() % in_file.size();
    std::vector<std::byte> found(
        2 * (round % 3 == 0 ? in_file.size() - first : random() % (in_file.size() - first)));
    std::vector<std::byte> expected(found.size());
    in_file.read(2 * first, found);
    in_memory.read(2 * first, expected);
    ASSERT_TRUE(found == expected) << shape_text(shape) << " by " << shape_text(strides);
  }
}

}  // namespace
}  // namespace mstore::test
