// Needs no seeds: besides decoding its input, it codes it, and decodes that with and without damage.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <vector>

#include "coding/paths.hpp"

namespace {

using namespace mstore::coding;
using Bytes = std::vector<std::byte>;

void require(bool condition) {
  if (!condition) std::abort();
}

/// The verdict and the bytes may not depend on the kernels, or on whether the base is overwritten.
void decode_every_way(const Bytes& coded, const Bytes& base) {
  for (const bool delta : {false, true}) {
    Bytes beside(base.size());
    Bytes over = base;
    const std::size_t given = delta ? base.size() : 0;
    const bool sound = decode_with(fastest_kernels(), coded, std::span(base).first(given), beside);
    require(sound == decode_with(kernels_baseline, coded, std::span(over).first(given), over));
    require(!sound || beside == over);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr std::size_t head = 8;
  if (size <= head) return 0;
  const auto dtype =
      static_cast<mstore::DType>(data[0] % (static_cast<int>(mstore::DType::float4_e2m1fn) + 1));
  // Now and then, long enough for several blocks.
  const std::size_t length = (1 + data[1] + 256 * (data[2] % 64U)) * (data[2] == 255 ? 20 : 1);
  const auto body = std::as_bytes(std::span(data, size).subspan(head));

  Bytes base(length);
  std::uint32_t noise = 0;
  for (std::byte& byte : base) {
    noise = noise * 1664525 + 1013904223;
    byte = static_cast<std::byte>(noise >> 24 & data[3]);
  }
  decode_every_way({body.begin(), body.end()}, base);

  Bytes chunk = base;
  for (std::size_t i = 0; i < length; i += 1U + data[4]) chunk[i] ^= body[i % body.size()];
  Bytes coded(length);
  const Coded alone = encode_with(kernels_baseline, dtype, chunk, {}, coded);
  const std::span<const std::byte> offered(base.data(), data[0] < 128 ? length : 0);
  const Coded best = encode(dtype, chunk, offered, coded);
  require(alone.form == Form::raw || (best.form != Form::raw && best.size <= alone.size));
  if (best.form == Form::raw) return 0;

  Bytes exact(coded.data(), coded.data() + best.size);
  Bytes out(length);
  require(decode(exact, offered.first(best.form == Form::delta ? length : 0), out) && out == chunk);
  exact[(data[5] + 256U * data[6]) % exact.size()] ^= std::byte{data[7]};
  decode_every_way(exact, base);
  return 0;
}
