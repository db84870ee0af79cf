#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mstore/tensor.hpp"

namespace mstore::npy {

inline constexpr std::string_view magic = "\x93NUMPY";
/// The magic, the version and the header's length lie within these bytes.
inline constexpr std::size_t preamble_size = 12;

/// What a .npy header says, whatever the dtype.
struct HeaderFields {
  /// A Python literal in UTF-8, as "'<f4'" or "[('x','<i4')]".
  std::string descr;
  bool fortran_order = false;
  Dims shape;
};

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
HeaderFields parse_fields(std::string_view start);
/// Empty unless the array is of numbers that mstore has a dtype for.
std::optional<ArrayHeader> numeric_header(const HeaderFields& fields);
/// All that precedes the elements.
std::string header_text(const HeaderFields& fields);
/// All that precedes the elements of `tensor` in C order. Empty if NumPy lacks the dtype.
std::optional<std::string> header_for(const TensorView& tensor);

/// Splits a Python literal, less its outer brackets, at the commas that no bracket or quote encloses.
std::vector<std::string_view> items_within(std::string_view literal, std::string_view brackets);
Dims parse_shape(std::string_view tuple);

}  // namespace mstore::npy
