#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "mstore/tensor.hpp"

// Arithmetic on shapes and strides.
namespace mstore {

using DimsView = std::span<const std::int64_t>;

/// Empty if the shape is negative, past the limits, or not whole bytes of a packed type.
std::optional<std::uint64_t> checked_nbytes(DType dtype, DimsView shape);

/// The following take a shape that `checked_nbytes` accepts.
std::uint64_t element_count(DimsView shape);
Dims contiguous_strides(DimsView shape);
bool is_contiguous(DimsView shape, DimsView strides);

/// The bytes that a view reaches, relative to its first element.
struct Extent {
  std::int64_t low = 0;
  std::int64_t high = 0;
};

/// Empty if the view is malformed or reaches past the limits.
std::optional<Extent> checked_extent(DType dtype, DimsView shape, DimsView strides);

/// Whether a well-formed view at `offset` stays inside `size` bytes.
bool view_fits(DType dtype, DimsView shape, DimsView strides, std::uint64_t offset, std::uint64_t size);

/// Lays `count` elements of `size` bytes, which lie `stride` bytes apart, end to end.
void copy_row(const std::byte* from, std::int64_t stride, std::size_t size, std::size_t count, std::byte* to);

/// Fills `out` with elements in C order, from element `first` on.
void gather(const std::byte* data, std::size_t element_size, DimsView shape, DimsView byte_strides,
            std::uint64_t first, std::span<std::byte> out);

/// As in "[768, 3072]".
std::string shape_text(DimsView shape);

}  // namespace mstore
