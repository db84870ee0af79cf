#include "tensor/backing.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace mstore {
namespace {

/// A deleter, since that is the one part of an untyped owner that can be asked for by type.
struct BackingMark {
  std::shared_ptr<const Backing> backing;
  void operator()(const void* /*object*/) { backing.reset(); }
};

/// Cuts a range of elements into boxes, and those until each is dense and small enough to fetch whole.
class BoxFetcher {
 public:
  BoxFetcher(const Backing& backing, std::size_t element_size, DimsView shape, DimsView byte_strides)
      : backing_(backing), element_size_(static_cast<std::int64_t>(element_size)) {
    for (std::size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] == 1) continue;
      box_.push_back(shape[i]);
      strides_.push_back(byte_strides[i]);
    }
    if (box_.empty()) box_ = strides_ = {1};
    steps_ = contiguous_strides(box_);
    by_stride_.resize(box_.size());
    std::iota(by_stride_.begin(), by_stride_.end(), 0);
    std::ranges::sort(by_stride_, {}, [&](std::size_t axis) { return std::abs(strides_[axis]); });
  }

  /// The axes before `axis` are fixed, and `first` counts from where they lead.
  void fetch_range(std::size_t axis, const std::byte* data, std::int64_t first, std::int64_t count,
                   std::byte* out) {
    const std::int64_t length = box_[axis];
    const std::int64_t step = steps_[axis];
    while (count > 0) {
      const std::byte* start = data + first / step * strides_[axis];
      const bool whole = first % step == 0 && count >= step;
      const std::int64_t taken = whole ? count / step * step : std::min(count, step - first % step);
      box_[axis] = whole ? count / step : 1;
      whole ? fetch_box(start, out) : fetch_range(axis + 1, start, first % step, taken, out);
      first += taken;
      count -= taken;
      out += taken * element_size_;
    }
    box_[axis] = length;
  }

 private:
  static constexpr std::int64_t largest_fetch = 1 << 20;
  /// Reading this much in vain costs about as much as another call.
  static constexpr std::int64_t widest_gap = 4096;

  void fetch_box(const std::byte* data, std::byte* out) {
    std::int64_t low = 0;
    std::int64_t extent = element_size_;
    std::size_t outermost = 0;
    bool sparse = false;
    for (const std::size_t axis : by_stride_) {
      if (box_[axis] == 1) continue;
      sparse |= std::abs(strides_[axis]) > extent + widest_gap;
      extent += (box_[axis] - 1) * std::abs(strides_[axis]);
      low += std::min<std::int64_t>((box_[axis] - 1) * strides_[axis], 0);
      outermost = axis;
    }
    if (!sparse && extent <= largest_fetch) {
      fetched_.resize(std::max(fetched_.size(), static_cast<std::size_t>(extent)));
      backing_.fetch(data + low, std::span(fetched_).first(static_cast<std::size_t>(extent)));
      return place(0, fetched_.data() - low, out);
    }
    const std::int64_t length = box_[outermost];
    const std::int64_t half = length / 2;
    box_[outermost] = half;
    fetch_box(data, out);
    box_[outermost] = length - half;
    fetch_box(data + half * strides_[outermost], out + half * steps_[outermost] * element_size_);
    box_[outermost] = length;
  }

  void place(std::size_t axis, const std::byte* from, std::byte* out) const {
    if (axis + 1 == box_.size()) {
      return copy_row(from, strides_[axis], static_cast<std::size_t>(element_size_),
                      static_cast<std::size_t>(box_[axis]), out);
    }
    for (std::int64_t i = 0; i < box_[axis]; ++i)
      place(axis + 1, from + i * strides_[axis], out + i * steps_[axis] * element_size_);
  }

  const Backing& backing_;
  std::int64_t element_size_;
  /// The lengths of the box in hand.
  Dims box_;
  /// In bytes of the source, and in elements of the output.
  Dims strides_;
  Dims steps_;
  std::vector<std::size_t> by_stride_;
  std::vector<std::byte> fetched_;
};

}  // namespace

std::shared_ptr<const void> owner_for(std::shared_ptr<const Backing> backing) {
  const void* object = backing.get();
  return {object, BackingMark{std::move(backing)}};
}

const Backing* backing_of(const std::shared_ptr<const void>& owner) {
  const auto* mark = std::get_deleter<BackingMark>(owner);
  return mark != nullptr ? mark->backing.get() : nullptr;
}

void gather(const Backing& backing, const std::byte* data, std::size_t element_size, DimsView shape,
            DimsView byte_strides, std::uint64_t first, std::span<std::byte> out) {
  if (out.empty()) return;
  BoxFetcher(backing, element_size, shape, byte_strides)
      .fetch_range(0, data, static_cast<std::int64_t>(first),
                   static_cast<std::int64_t>(out.size() / element_size), out.data());
}

}  // namespace mstore
