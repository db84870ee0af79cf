#include "tensor/footprint.hpp"

#include <cstdlib>

namespace mstore {

Footprint::Footprint(const TensorView& tensor)
    : begin_(reinterpret_cast<std::uintptr_t>(tensor.data())), run_(tensor.nbytes()) {
  std::uint64_t extent = run_;
  if (!tensor.contiguous()) {
    const std::uint64_t size = info(tensor.dtype()).size();
    std::vector<Axis> axes;
    for (std::size_t i = 0; i < tensor.rank(); ++i) {
      const auto length = static_cast<std::uint64_t>(tensor.shape()[i]);
      if (length == 1 || tensor.strides()[i] == 0) continue;
      const std::uint64_t stride = static_cast<std::uint64_t>(std::abs(tensor.strides()[i])) * size;
      if (tensor.strides()[i] < 0) begin_ -= (length - 1) * stride;
      axes.push_back({length, stride, 0});
    }
    std::ranges::sort(axes, {}, &Axis::stride);
    extent = run_ = size;
    for (const Axis& axis : axes) {
      if (axes_.empty() && axis.stride <= run_) {
        run_ += (axis.length - 1) * axis.stride;
      } else if (!axes_.empty() && axis.stride % axes_.back().stride == 0 &&
                 axis.stride / axes_.back().stride <= axes_.back().length) {
        // Sliding windows revisit the same runs; merged, each is visited once.
        axes_.back().length += (axis.length - 1) * (axis.stride / axes_.back().stride);
      } else {
        axes_.push_back({axis.length, axis.stride, extent});
      }
      extent += (axis.length - 1) * axis.stride;
    }
  }
  end_ = begin_ + extent;
}

}  // namespace mstore
