#pragma once

#include <optional>
#include <string>

#include "formats/numpy/array_header.hpp"
#include "mstore/value.hpp"

// Arrays whose elements are not numbers of a dtype that mstore has.
namespace mstore::npy {

/// A composite of the array's bytes and its header's three fields.
inline constexpr std::string_view opaque_kind = "numpy.array";
/// Metadata: the `descr` of each array that was read as strings, by its name.
inline constexpr std::string_view string_types_key = "mstore.npy_types";

/// The size of the array. Throws `Unholdable` for pickled objects.
std::uint64_t odd_array_size(const HeaderFields& fields);
/// Whether it is of strings, and small enough for nested lists.
bool fits_lists(const HeaderFields& fields);
/// A str, bytes, or nested lists of them. Empty if some character is not Unicode's.
std::optional<Value> decode_strings(const HeaderFields& fields, std::string_view elements);
/// `bytes` is a vector of uint8.
Composite opaque_array(const HeaderFields& fields, TensorView bytes);

struct EncodedArray {
  HeaderFields fields;
  TensorView bytes;
};

/// Empty unless `value` is still a rectangular array of the strings of `descr`, which grows if it must.
std::optional<EncodedArray> encode_strings(const Value& value, std::string_view descr);
/// Empty unless it is as `opaque_array` makes them.
std::optional<EncodedArray> encode_opaque(const Composite& composite);

}  // namespace mstore::npy
