#pragma once

#include <cstddef>
#include <cstring>
#include <span>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace mstore {

inline constexpr std::size_t cache_line = 64;

/// Copies to `out`, which starts on a cache line, without first reading what it overwrites. `memcpy` does
/// that only for blocks larger than most tensors, and otherwise takes half as long again.
inline void streaming_copy(std::span<std::byte> out, const std::byte* in) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t ahead = 1024;
  if (out.size() >= ahead) {
    for (; done + cache_line <= out.size(); done += cache_line) {
      if (done + ahead < out.size()) __builtin_prefetch(in + done + ahead);
      const auto* from = reinterpret_cast<const __m128i*>(in + done);
      auto* to = reinterpret_cast<__m128i*>(out.data() + done);
      const __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
      const __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
      _mm_stream_si128(to, a);
      _mm_stream_si128(to + 1, b);
      _mm_stream_si128(to + 2, c);
      _mm_stream_si128(to + 3, d);
    }
    // A mutex does not order such stores.
    _mm_sfence();
  }
#endif
  if (done < out.size()) std::memcpy(out.data() + done, in + done, out.size() - done);
}

}  // namespace mstore
