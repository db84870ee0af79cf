#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <thread>

#include "device/download.hpp"
#include "device/upload.hpp"

namespace mstore::device {
namespace {

using Memory = std::vector<std::byte>;

constexpr RingShape little_ring{.buffer_size = 4096, .buffers = 3, .largest_small = 512, .job_size = 512};

/// Copies a piece at the last moment, or at a random one before, whatever was started after it.
class LateBus final : public InboundBus {
 public:
  enum Direction { to_device, from_device };
  LateBus(Direction direction, std::vector<Memory> held, unsigned seed)
      : arrays(std::move(held)), direction_(direction), random_(seed) {}

  std::vector<std::byte*> buffers(std::size_t count, std::uint64_t size) override {
    buffers_.assign(count, Memory(size));
    std::vector<std::byte*> addresses;
    for (Memory& buffer : buffers_) addresses.push_back(buffer.data());
    return addresses;
  }

  void exchange(std::span<const Start> starts, std::optional<std::size_t> awaited) override {
    callers.insert(std::this_thread::get_id());
    if (++exchanges == failing_exchange) throw Error("the device fell off the bus");
    for (const auto& [buffer, cargo] : starts) {
      // A reader that is still at this buffer gets garbage.
      if (direction_ == from_device) std::ranges::fill(buffers_.at(buffer), std::byte{0xEE});
      for (const std::vector<Piece>* pieces : {&cargo->small, &cargo->large}) {
        for (const Piece& piece : *pieces) under_way.emplace_back(buffer, piece);
      }
      bytes_moved += cargo->bytes;
    }
    std::ranges::shuffle(under_way, random_);
    std::erase_if(under_way, [&](const std::pair<std::size_t, Piece>& copy) {
      if ((copy.first != awaited || !keeps_its_word) && random_() % 8 != 0) return false;
      finish(buffers_.at(copy.first), copy.second);
      return true;
    });
  }

  std::shared_ptr<void> pin(std::span<std::byte> /*memory*/) override {
    return std::make_shared<int>(++pins);
  }
  void copy_into(std::span<std::byte> memory, std::span<const Piece> pieces) override {
    for (const Piece& piece : pieces) finish(memory, piece);
  }

  void finish(std::span<std::byte> memory, const Piece& piece) {
    ASSERT_LE(piece.position + piece.length, memory.size());
    ASSERT_LE(piece.offset + piece.length, arrays.at(piece.array).size());
    std::byte* far = arrays[piece.array].data() + piece.offset;
    std::byte* near = memory.data() + piece.position;
    std::memcpy(direction_ == to_device ? far : near, direction_ == to_device ? near : far, piece.length);
  }

  std::vector<Memory> arrays;
  std::vector<std::pair<std::size_t, Piece>> under_way;
  std::set<std::thread::id> callers;
  std::uint64_t bytes_moved = 0;
  int exchanges = 0;
  int pins = 0;
  int failing_exchange = -1;
  /// Without this, a wait returns early, so that buffers are reused too soon.
  bool keeps_its_word = true;

 private:
  Direction direction_;
  std::mt19937 random_;
  std::vector<Memory> buffers_;
};

std::vector<Memory> random_arrays(unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Memory> arrays(40);
  for (Memory& array : arrays) {
    array.resize(random() % 8 == 0 ? 0 : random() % (random() % 2 == 0 ? 600 : 10'000));
    for (std::byte& byte : array) byte = static_cast<std::byte>(random());
  }
  return arrays;
}

std::uint64_t total_of(const std::vector<Memory>& arrays) {
  std::uint64_t total = 0;
  for (const Memory& array : arrays) total += array.size();
  return total;
}

struct Sending {
  explicit Sending(unsigned seed) : given(random_arrays(seed)), bus(LateBus::to_device, given, seed) {
    for (const Memory& array : given) sources.push_back({array.size(), array.data(), nullptr});
    for (Memory& array : bus.arrays) std::ranges::fill(array, std::byte{0});
  }
  void run(unsigned threads, std::size_t buffers = little_ring.buffers) {
    const EnvironmentScope scope({.threads = threads});
    RingShape shape = little_ring;
    shape.buffers = buffers;
    upload(sources, bus, Context::begin(), shape);
  }

  std::vector<Memory> given;
  std::vector<StorageData> sources;
  LateBus bus;
};

struct Fetching {
  explicit Fetching(unsigned seed, bool is_expected = true)
      : bus(std::make_shared<LateBus>(LateBus::from_device, random_arrays(seed), seed)) {
    const auto download = std::make_shared<Download>(bus, little_ring);
    for (std::uint32_t i = 0; i < bus->arrays.size(); ++i) {
      const std::uint64_t size = bus->arrays[i].size();
      const std::shared_ptr<const FarStorage> array = download->array(i, size);
      if (is_expected) array->expect(0, size);
      storages.push_back({size, nullptr, std::make_shared<FarRange>(array, 0)});
      got.emplace_back(size);
      for (std::uint64_t at = 0; at < size; at += 1000)
        reads.push_back({i, at, std::min<std::uint64_t>(1000, size - at)});
    }
  }
  void run(unsigned threads) {
    parallel_for(
        reads.size(), std::uint64_t{1} << 40,
        [&](std::size_t i) {
          const Piece& read = reads[i];
          storages[read.array].read(read.offset,
                                    std::span(got[read.array]).subspan(read.offset, read.length));
        },
        threads);
  }

  std::shared_ptr<LateBus> bus;
  std::vector<StorageData> storages;
  std::vector<Piece> reads;
  std::vector<Memory> got;
};

TEST(Ring, AnUploadArrivesWholeInWhateverOrderItsCopiesEnd) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    Sending job(seed);
    job.run(1 + seed % 5, 2 + seed % 3);
    ASSERT_TRUE(job.bus.arrays == job.given) << seed;
    EXPECT_TRUE(job.bus.under_way.empty());
    EXPECT_EQ(job.bus.bytes_moved, total_of(job.given));
    EXPECT_EQ(job.bus.callers, std::set{std::this_thread::get_id()});
  }
}

TEST(Ring, ADownloadMovesEachByteOnceFromOneThread) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    Fetching job(seed, seed % 10 != 9);
    job.run(1 + seed % 5);
    ASSERT_TRUE(job.got == job.bus->arrays) << seed;
    EXPECT_EQ(job.bus->callers.size(), 1U);
    // Threads may overtake each other by a whole ring, and then something is fetched again.
    if (seed % 5 == 0) {
      EXPECT_EQ(job.bus->bytes_moved, total_of(job.got));
    }
  }
}

TEST(Ring, ADownloadRunsAheadOfItsReader) {
  Fetching job(1);
  job.reads.resize(1);
  job.run(1);
  EXPECT_EQ(job.bus->exchanges, 1);
  EXPECT_GT(job.bus->bytes_moved, 2 * little_ring.buffer_size);
}

TEST(Ring, ReadsInAnyOrderAndTwiceCostNoMoreThanTheirOwnBytesExtra) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Fetching job(seed);
    const std::vector<Piece> once = job.reads;
    job.reads.insert(job.reads.end(), once.begin(), once.end());
    std::mt19937 random(seed);
    std::ranges::shuffle(std::span(job.reads).first(once.size()), random);
    // Two threads must not write the same bytes.
    if (seed % 2 == 1) job.reads.resize(once.size());
    job.run(seed % 2 == 1 ? 6 : 1);
    ASSERT_TRUE(job.got == job.bus->arrays) << seed;
    EXPECT_LE(job.bus->bytes_moved, 3 * total_of(job.got));
  }
}

TEST(Ring, TheBusOfTheseTestsExposesABufferThatIsReusedTooEarly) {
  Sending sending(1);
  sending.bus.keeps_its_word = false;
  sending.run(1);
  sending.bus.keeps_its_word = true;
  for (std::size_t buffer = 0; buffer < little_ring.buffers; ++buffer) sending.bus.exchange({}, buffer);
  EXPECT_FALSE(sending.bus.arrays == sending.given);

  Fetching fetching(1);
  fetching.bus->keeps_its_word = false;
  fetching.run(1);
  EXPECT_FALSE(fetching.got == fetching.bus->arrays);
}

TEST(Ring, AFailureOfTheBusEndsEveryThread) {
  for (int exchange = 1; exchange < 12; ++exchange) {
    Sending sending(2);
    sending.bus.failing_exchange = exchange;
    EXPECT_THROW(sending.run(4), Error);

    Fetching fetching(2);
    fetching.bus->failing_exchange = exchange;
    EXPECT_THROW(fetching.run(4), Error);
    EXPECT_THROW(fetching.run(1), Error);
    EXPECT_EQ(fetching.bus->exchanges, exchange);
  }
}

TEST(Ring, AFailedReadEndsAnUpload) {
  struct Unreadable final : ByteReader {
    void read(std::uint64_t, std::span<std::byte>) const override { throw FormatError("a bad sector"); }
  };
  for (std::size_t array = 0; array < 40; array += 3) {
    Sending job(3);
    if (job.given[array].empty()) continue;
    job.sources[array].reader = std::make_shared<Unreadable>();
    EXPECT_THROW(job.run(4), FormatError);
  }
}

TEST(Ring, LargeStoragesLandWithoutItInMemoryThatIsPinnedOnce) {
  std::shared_ptr<void> pin;
  for (const int pins : {1, 0}) {
    Fetching job(4);
    std::vector<std::uint64_t> positions{0};
    for (const Memory& array : job.got) positions.push_back(positions.back() + array.size());
    Memory memory(positions.back());
    const std::vector<bool> landed = Download::land(job.storages, positions, memory, pin);
    std::uint64_t small_bytes = 0;
    for (std::size_t i = 0; i < landed.size(); ++i) {
      const std::span<std::byte> place = std::span(memory).subspan(positions[i], job.got[i].size());
      EXPECT_EQ(landed[i], place.size() > little_ring.largest_small);
      if (!landed[i]) job.storages[i].read(0, place);
      small_bytes += landed[i] ? 0 : place.size();
      ASSERT_TRUE(std::ranges::equal(place, job.bus->arrays[i])) << i;
    }
    EXPECT_EQ(job.bus->bytes_moved, small_bytes);
    EXPECT_EQ(job.bus->pins, pins);
  }
}

}  // namespace
}  // namespace mstore::device
