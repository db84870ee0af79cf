#include <unistd.h>
#include <zlib.h>

#include <atomic>
#include <thread>

#include "formats/zip/archive.hpp"
#include "support/support.hpp"

namespace mstore::test {
namespace {

std::string raw_deflate(std::string_view plain) {
  std::string packed(compressBound(plain.size()), '\0');
  uLongf length = packed.size();
  require(compress2(reinterpret_cast<Bytef*>(packed.data()), &length,
                    reinterpret_cast<const Bytef*>(plain.data()), plain.size(), 1) == Z_OK,
          "cannot deflate");
  // A zip member lacks zlib's header and trailer.
  return packed.substr(2, length - 6);
}

TEST(Inflater, ServesAChildForkedWhileAnotherThreadInflates) {
  const TensorView values = noise(1, 9 << 20);
  const std::string_view plain = text_of({values.data(), values.nbytes()});
  const std::string packed = raw_deflate(plain);
  const auto crc =
      static_cast<std::uint32_t>(crc32_z(0, reinterpret_cast<const Bytef*>(plain.data()), plain.size()));
  const auto member = zip::inflater({"w", Stretch(packed), plain.size(), crc, true}, nullptr, "m.npz");
  const auto inflate_into = [&](std::string& out) {
    member->read(0, std::as_writable_bytes(std::span(out)));
  };

  std::atomic<unsigned> rounds = 0;
  const std::jthread inflating([&](const std::stop_token& stop) {
    for (std::string out(plain.size(), '\0'); !stop.stop_requested(); ++rounds) inflate_into(out);
  });
  for (int child = 0; child < 5; ++child) {
    for (const unsigned seen = rounds; rounds == seen;) std::this_thread::yield();
    const int status = wait_for(spawn([&] {
      ::alarm(20);
      std::string out(plain.size(), '\0');
      inflate_into(out);
      require(out == plain, "the child inflated other bytes");
    }));
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace mstore::test
