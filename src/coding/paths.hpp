#pragma once

#include <cstddef>
#include <span>

#include "coding/coding.hpp"
#include "coding/kernels.hpp"

// The codings by a chosen set of kernels. Every set gives the same bytes.
namespace mstore::coding {

inline KernelSet& fastest_kernels() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return kernels_avx2;
#endif
  return kernels_baseline;
}

Coded encode_with(KernelSet& kernels, DType dtype, std::span<const std::byte> chunk,
                  std::span<const std::byte> base, std::span<std::byte> out);
[[nodiscard]] bool decode_with(KernelSet& kernels, std::span<const std::byte> coded,
                               std::span<const std::byte> base, std::span<std::byte> out);

}  // namespace mstore::coding
