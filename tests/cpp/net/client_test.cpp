// What the sanitisers should see. tests/python/test_backend*.py have the rest.

#include <atomic>
#include <thread>

#include "remote/backend.hpp"
#include "support/minio.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

class BucketThreads : public testing::Test {
 protected:
  void SetUp() override {
    if (may_skip_minio()) GTEST_SKIP() << "MinIO is not installed";
    bucket = remote::open_backend(fresh_s3_location());
  }

  std::string read(const net::Call& through, const std::string& key) const {
    std::string bytes;
    bucket->get(through,
                {.key = key, .receive = [&](std::span<const std::byte> part) { bytes += text_of(part); }});
    return bytes;
  }

  std::shared_ptr<remote::Backend> bucket;
  const net::Call call;
};

TEST_F(BucketThreads, ShareOneBackEndFromItsFirstUse) {
  call.together(16, 8, [&](const net::Call& branch, std::size_t i) {
    const std::string bytes(100'000 + i, static_cast<char>(i));
    bucket->put(branch, cat("packs/", i), bytes_of(bytes), nullptr);
    require(read(branch, cat("packs/", i)) == bytes, "other bytes came back");
  });
  EXPECT_EQ(call.requests(), 32U);
  Names keys;
  bucket->list(call, "packs", [&](const remote::Listed& object) { keys.push_back(object.key); });
  EXPECT_EQ(keys.size(), 16U);
  bucket->remove(call, keys);
  EXPECT_EQ(read(call, "packs/3"), "");
}

TEST_F(BucketThreads, PassOnWhatAReceiverThrowsAndGoOn) {
  const std::string bytes(1 << 20, 'x');
  bucket->put(call, "a", bytes_of(bytes), nullptr);
  const remote::Get refusing{.key = "a",
                             .receive = [](std::span<const std::byte>) { throw CorruptError("no"); }};
  EXPECT_EQ(message_of<CorruptError>([&] { bucket->get(call, refusing); }), "no");
  EXPECT_EQ(call.requests(), 2U);
  EXPECT_EQ(read(call, "a"), bytes);
}

using BucketFork = BucketThreads;

TEST_F(BucketFork, AChildLeavesItsParentsConnectionsAlone) {
  const std::string bytes(200'000, 'p');
  bucket->put(call, "parent", bytes_of(bytes), nullptr);
  bucket->put(call, "child", bytes_of("c"), nullptr);
  std::atomic<std::uint64_t> reads = 0, wrong = 0;
  {
    const std::jthread reader([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++reads) wrong += read(call, "parent") != bytes;
    });
    for (unsigned round = 0; round < effort(8, 300); ++round) {
#ifndef __SANITIZE_ADDRESS__
      // ASan's allocator may be inherited locked.
      EXPECT_EQ(wait_for(spawn([&] {
                  require(read(net::Call(), "child") == "c", "other bytes came back");
                  bucket.reset();
                })),
                0);
#endif
      wrong += read(call, "child") != "c";
      ++reads;
    }
  }
  EXPECT_EQ(wrong, 0U);
  EXPECT_EQ(call.requests(), 2 + reads);
}

}  // namespace
}  // namespace mstore::test
