// The codings, for ctypes. A null base is none.

#include "coding/coding.hpp"

using namespace mstore;

/// The coded size, which is negative for a delta and 0 for raw.
extern "C" long encode(int dtype, const std::byte* chunk, const std::byte* base, std::size_t size,
                       std::byte* out) {
  const auto coded =
      coding::encode(static_cast<DType>(dtype), {chunk, size}, {base, base ? size : 0}, {out, size});
  return static_cast<long>(coded.size) * (coded.form == coding::Form::delta ? -1 : 1);
}

extern "C" bool decode(const std::byte* coded, std::size_t coded_size, const std::byte* base,
                       std::size_t size, std::byte* out) {
  return coding::decode({coded, coded_size}, {base, base ? size : 0}, {out, size});
}
