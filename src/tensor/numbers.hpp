#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "mstore/value.hpp"

// The values of elements, whatever their dtype.
namespace mstore {

/// How foreign memory differs from the values that it stands for.
struct Conversion {
  bool swap_bytes = false;
  bool conjugate = false;
  bool negate = false;
};

/// 2 for a complex dtype, else 1.
unsigned component_count(DType dtype);

/// Decodes the components of contiguous elements, as many as `out` holds.
void decode(DType dtype, const std::byte* bytes, std::span<double> out);

/// A bool, an exact integer, a float, or a list of two floats.
Value plain_number(const Scalar& scalar);

/// Applies `conversion` to contiguous elements, in place.
void apply(Conversion conversion, DType dtype, std::span<std::byte> bytes);

/// Reads a tensor in C order, a bounded batch at a time.
class NumberReader {
 public:
  explicit NumberReader(const TensorView& tensor) : tensor_(tensor), left_(tensor.size()) {}

  /// False at the end.
  bool next();
  std::span<const std::byte> bytes() const { return bytes_; }
  std::span<const double> components() const { return components_; }

 private:
  const TensorView& tensor_;
  std::uint64_t left_;
  std::uint64_t offset_ = 0;
  std::vector<std::byte> bytes_;
  std::vector<double> components_;
};

}  // namespace mstore
