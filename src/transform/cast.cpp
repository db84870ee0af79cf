#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <tuple>

#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "mstore/transform.hpp"
#include "tensor/memory.hpp"
#include "tensor/numbers.hpp"
#include "transform/unread_cast.hpp"
#include "transform/wide_floats.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// To the nearest, and to the even one of two.
std::uint32_t shift_rounding(std::uint32_t bits, std::uint32_t shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

std::uint16_t bfloat16_bits(double value) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return static_cast<std::uint16_t>(is_nan ? (bits >> 16) | 0x40 : shift_rounding(bits, 16));
}

std::uint16_t float16_bits(double value) {
  // The exponent that float32 gives to float16's smallest normal number.
  constexpr std::uint32_t first_normal = 127 - 14;
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const std::uint32_t magnitude = bits & 0x7fffffff;
  const std::uint32_t exponent = magnitude >> 23;
  std::uint32_t rounded = 0;
  if (magnitude > 0x7f800000) {
    rounded = 0x7e00;
  } else if (exponent >= first_normal) {
    rounded = std::min(shift_rounding(magnitude - ((first_normal - 1) << 23), 13), 0x7c00U);
  } else if (exponent + 11 >= first_normal) {
    rounded = shift_rounding((magnitude & 0x7fffff) | 0x800000, 13 + first_normal - exponent);
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000) | rounded);
}

template <typename Encode>
void encode_each(std::span<const double> values, std::byte* out, Encode encode) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto element = encode(values[i]);
    std::memcpy(out + i * sizeof element, &element, sizeof element);
  }
}

void encode_floats(DType dtype, std::span<const double> values, std::byte* out) {
  switch (dtype) {
    case DType::float16: return encode_each(values, out, [](double value) { return float16_bits(value); });
    case DType::bfloat16: return encode_each(values, out, [](double value) { return bfloat16_bits(value); });
    case DType::float32:
      return encode_each(values, out, [](double value) { return static_cast<float>(value); });
    default: return encode_each(values, out, [](double value) { return value; });
  }
}

/// Fills `out` with a tensor's elements from `first` on, as `dtype`.
void convert_elements(const TensorView& from, std::uint64_t first, DType dtype, std::span<std::byte> out) {
  constexpr std::uint64_t batch = 2048;
  // A reader's every call may be a system call, or a copy from a device.
  const std::uint64_t stretch = from.reader() ? 64 * batch : batch;
  const std::size_t from_size = info(from.dtype()).size();
  const std::size_t size = info(dtype).size();
  const std::uint64_t count = out.size() / size;
  std::vector<std::byte> bytes(std::min(stretch, count) * from_size);
  std::vector<double> values(std::min(batch, count));
  for (std::uint64_t at = 0; at < count; at += batch) {
    if (at % stretch == 0)
      from.read((first + at) * from_size, std::span(bytes).first(std::min(stretch, count - at) * from_size));
    const std::span<double> part = std::span(values).first(std::min(batch, count - at));
    decode(from.dtype(), bytes.data() + at % stretch * from_size, part);
    encode_floats(dtype, part, out.data() + at * size);
  }
}

class CastingReader final : public ByteReader {
 public:
  CastingReader(TensorView from, DType dtype) : from_(std::move(from)), dtype_(dtype) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    convert_elements(from_, offset / info(dtype_).size(), dtype_, out);
  }

 private:
  TensorView from_;
  DType dtype_;
};

class Casting {
 public:
  explicit Casting(DType dtype) : dtype_(dtype) {}

  /// Leaves out composites, whose parts have the dtypes that their kind demands.
  void collect(Value& value, std::size_t depth = 0) {
    if (depth > limits::tree_depth)
      throw UnsupportedError(cat("the tree is nested deeper than the limit of ", limits::tree_depth));
    if (auto* tensor = value.get_if<TensorView>()) {
      if (is_wide_float(tensor->dtype()) && tensor->dtype() != dtype_) {
        ties_[{tensor->data(), tensor->reader().get(), tensor->dtype(), tensor->shape(), tensor->strides()}]
            .push_back(tensor);
      }
    } else if (const std::vector<Value>* items = items_of(value)) {
      for (const Value& item : *items) collect(const_cast<Value&>(item), depth + 1);
    } else if (auto* dict = value.get_if<Dict>()) {
      for (Member& member : dict->members) collect(member.value, depth + 1);
    }
  }

  void run() {
    const std::size_t size = info(dtype_).size();
    std::vector<std::uint64_t> sizes;
    std::vector<Piece> pieces;
    std::uint64_t total = 0;
    for (const auto& tie : ties_) {
      const TensorView& from = *tie.second[0];
      if (from.size() > (limits::tensor_bytes - total) / size)
        throw UnsupportedError(cat("the result would pass the limit of ", limits::tensor_bytes, " bytes"));
      total += sizes.emplace_back(from.size() * size);
    }
    std::vector<Buffer> buffers = allocate_together(sizes);
    auto buffer = buffers.begin();
    for (const auto& tie : ties_) {
      for (std::uint64_t start = 0; start < tie.second[0]->size(); start += piece_elements)
        pieces.push_back({tie.second[0], start, buffer->data});
      ++buffer;
    }
    parallel_for(pieces.size(), total, [&](std::size_t i) {
      convert(pieces[i]);
      report_progress({"casting", total / pieces.size() * i, total});
    });

    buffer = buffers.begin();
    for (const auto& tie : ties_) {
      buffer->shared = tie.second.size() > 1;
      for (TensorView* slot : tie.second) {
        TensorView made(*buffer, 0, dtype_, slot->shape());
        made.set_traits(slot->traits());
        *slot = std::move(made);
      }
      ++buffer;
    }
  }

  void defer() {
    for (const auto& tie : ties_) {
      const auto reader = std::make_shared<CastingReader>(*tie.second[0], dtype_);
      for (TensorView* slot : tie.second) {
        TensorView made = TensorView::deferred(dtype_, slot->shape(), reader);
        made.set_traits(slot->traits());
        *slot = std::move(made);
      }
    }
  }

 private:
  static constexpr std::uint64_t piece_elements = 1 << 19;

  struct Piece {
    const TensorView* from;
    std::uint64_t start;
    /// Of the whole tensor.
    std::byte* destination;
  };

  void convert(const Piece& piece) const {
    const std::size_t size = info(dtype_).size();
    const std::uint64_t count = std::min(piece_elements, piece.from->size() - piece.start);
    convert_elements(*piece.from, piece.start, dtype_,
                     {piece.destination + piece.start * size, count * size});
  }

  const DType dtype_;
  std::map<std::tuple<const void*, const void*, DType, Dims, Dims>, std::vector<TensorView*>> ties_;
};

}  // namespace

Value cast(Value tree, DType dtype) {
  if (!is_wide_float(dtype))
    throw ArgumentError(
        cat("cannot cast to ", info(dtype).name, "; choose float16, bfloat16, float32 or float64"));
  Casting casting(dtype);
  casting.collect(tree);
  casting.run();
  return tree;
}

Value cast_when_read(Value tree, DType dtype) {
  Casting casting(dtype);
  casting.collect(tree);
  casting.defer();
  return tree;
}

}  // namespace mstore
