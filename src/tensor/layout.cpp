#include "tensor/layout.hpp"

#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "mstore/limits.hpp"

namespace mstore {
namespace {

template <std::size_t Size>
void copy_row_of(const std::byte* from, std::int64_t stride, std::size_t count, std::byte* to) {
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(to + i * Size, from + static_cast<std::int64_t>(i) * stride, Size);
  }
}

}  // namespace

void copy_row(const std::byte* from, std::int64_t stride, std::size_t size, std::size_t count,
              std::byte* to) {
  if (stride == static_cast<std::int64_t>(size)) {
    std::memcpy(to, from, count * size);
    return;
  }
  switch (size) {
    case 1: return copy_row_of<1>(from, stride, count, to);
    case 2: return copy_row_of<2>(from, stride, count, to);
    case 4: return copy_row_of<4>(from, stride, count, to);
    case 8: return copy_row_of<8>(from, stride, count, to);
    default: return copy_row_of<16>(from, stride, count, to);
  }
}

std::optional<std::uint64_t> checked_nbytes(DType dtype, DimsView shape) {
  if (shape.size() > limits::rank) return {};
  std::uint64_t bits = info(dtype).bits;
  bool empty = false;
  for (const std::int64_t length : shape) {
    if (length < 0) return {};
    empty |= length == 0;
    // An empty tensor's other lengths are held to the limit too, so that its strides cannot overflow.
    if (__builtin_mul_overflow(bits, std::max<std::int64_t>(length, 1), &bits)) return {};
  }
  if (bits / 8 > limits::tensor_bytes || (!empty && bits % 8 != 0)) return {};
  return empty ? 0 : bits / 8;
}

std::uint64_t element_count(DimsView shape) {
  std::uint64_t count = 1;
  for (const std::int64_t length : shape) count *= static_cast<std::uint64_t>(length);
  return count;
}

Dims contiguous_strides(DimsView shape) {
  Dims strides(shape.size());
  std::int64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    strides[i] = step;
    step *= std::max<std::int64_t>(shape[i], 1);
  }
  return strides;
}

bool is_contiguous(DimsView shape, DimsView strides) {
  std::int64_t step = 1;
  bool ordered = true;
  for (std::size_t i = shape.size(); i-- > 0;) {
    ordered &= shape[i] == 1 || strides[i] == step;
    step *= shape[i];
  }
  return ordered || step == 0;
}

std::optional<Extent> checked_extent(DType dtype, DimsView shape, DimsView strides) {
  const std::optional<std::uint64_t> nbytes = checked_nbytes(dtype, shape);
  if (!nbytes || shape.size() != strides.size()) return {};
  if (is_contiguous(shape, strides)) return Extent{0, static_cast<std::int64_t>(*nbytes)};
  if (info(dtype).packed()) return {};

  constexpr auto most = static_cast<std::int64_t>(limits::tensor_bytes);
  const std::int64_t size = info(dtype).size();
  Extent extent{0, size};
  for (std::size_t i = 0; i < shape.size(); ++i) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(strides[i], (shape[i] - 1) * size, &reach)) return {};
    if (reach > most || reach < -most) return {};
    (reach < 0 ? extent.low : extent.high) += reach;
  }
  if (extent.high - extent.low > most) return {};
  return extent;
}

bool view_fits(DType dtype, DimsView shape, DimsView strides, std::uint64_t offset, std::uint64_t size) {
  const std::optional<Extent> extent = checked_extent(dtype, shape, strides);
  return extent && offset <= size && static_cast<std::uint64_t>(-extent->low) <= offset &&
         static_cast<std::uint64_t>(extent->high) <= size - offset;
}

void gather(const std::byte* data, std::size_t element_size, DimsView shape, DimsView byte_strides,
            std::uint64_t first, std::span<std::byte> out) {
  if (out.empty()) return;
  struct Axis {
    std::int64_t length, stride, index;
  };
  // Innermost first, with neighbours that continue each other merged.
  std::vector<Axis> axes;
  for (std::size_t i = shape.size(); i-- > 0;) {
    if (shape[i] == 1) continue;
    if (!axes.empty() && byte_strides[i] == axes.back().length * axes.back().stride) {
      axes.back().length *= shape[i];
    } else {
      axes.push_back({shape[i], byte_strides[i], 0});
    }
  }
  if (axes.empty()) axes.push_back({1, 0, 0});

  std::int64_t position = 0;
  auto rest = static_cast<std::int64_t>(first);
  for (Axis& axis : axes) {
    axis.index = rest % axis.length;
    rest /= axis.length;
    position += axis.index * axis.stride;
  }
  while (!out.empty()) {
    Axis& row = axes[0];
    const std::size_t count =
        std::min(static_cast<std::size_t>(row.length - row.index), out.size() / element_size);
    copy_row(data + position, row.stride, element_size, count, out.data());
    out = out.subspan(count * element_size);
    position -= row.index * row.stride;
    row.index = 0;
    for (Axis& axis : std::span(axes).subspan(1)) {
      position += axis.stride;
      if (++axis.index < axis.length) break;
      position -= axis.length * axis.stride;
      axis.index = 0;
    }
  }
}

std::string shape_text(DimsView shape) {
  std::vector<std::string> lengths;
  for (const std::int64_t length : shape) lengths.push_back(cat(length));
  return cat("[", join(lengths, ", "), "]");
}

}  // namespace mstore
