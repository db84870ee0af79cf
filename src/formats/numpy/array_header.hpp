#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "mstore/tensor.hpp"

namespace mstore::npy {

inline constexpr std::string_view magic = "\x93NUMPY";
/// The magic, the version and the header's length lie within these bytes.
inline constexpr std::size_t preamble_size = 12;

/// An array as NumPy describes one, in a .npy file or in a pickle.
struct ArrayHeader {
  /// `descr` is as "<f4". Throws `Unholdable` for strings, records, objects and dates.
  void set_type(std::string_view descr);
  /// Throws `Malformed` unless the array takes `available` bytes.
  void check_size(std::uint64_t available) const;
  TensorView view(const Buffer& buffer, std::uint64_t offset) const;

  DType dtype = DType::float64;
  bool big_endian = false;
  bool fortran_order = false;
  Dims shape;
};

/// Where a .npy file's elements start.
std::uint64_t data_offset(std::string_view preamble);
/// `start` reaches at least to `data_offset`.
ArrayHeader parse_header(std::string_view start);
/// All that precedes the elements of `tensor` in C order. Empty if NumPy lacks the dtype.
std::optional<std::string> header_for(const TensorView& tensor);

}  // namespace mstore::npy
