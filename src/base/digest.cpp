#include "base/digest.hpp"

#include <sys/random.h>

#include <cerrno>
#include <charconv>

#include "base/xxh3.hpp"
#include "mstore/error.hpp"

namespace mstore {

Digest Digest::of(std::span<const std::byte> bytes) {
  Digest digest;
#if defined(__x86_64__)
  static const auto kernel = __builtin_cpu_supports("avx2") ? xxh3_avx2 : xxh3_baseline;
#else
  const auto kernel = xxh3_baseline;
#endif
  kernel(bytes.data(), bytes.size(), &digest.low, &digest.high);
  return digest;
}

Digest Digest::random() {
  Digest digest;
  if (getentropy(&digest, sizeof digest) != 0) throw SystemError(errno, "read", "the system's random source");
  return digest;
}

std::optional<Digest> Digest::parse(std::string_view hex) {
  if (hex.size() != 32 || hex.find_first_not_of("0123456789abcdef") != std::string_view::npos) return {};
  Digest digest;
  std::from_chars(hex.data(), hex.data() + 16, digest.high, 16);
  std::from_chars(hex.data() + 16, hex.data() + 32, digest.low, 16);
  return digest;
}

std::string Digest::hex() const {
  std::string out(32, '0');
  for (unsigned i = 0; i < 32; ++i) {
    out[i] = "0123456789abcdef"[((i < 16 ? high : low) >> (60 - 4 * (i % 16))) & 15];
  }
  return out;
}

}  // namespace mstore
