#include "transform/rowwise.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/arithmetic.hpp"
#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "model/arrangement.hpp"
#include "tensor/layout.hpp"
#include "tensor/memory.hpp"
#include "tensor/numbers.hpp"
#include "transform/wide_floats.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// Rows whose sums advance together: each sum must go in order, and one alone would wait on every addition.
constexpr std::size_t summed_together = 8;

/// A tensor's rows, cut into blocks that stay in the cache.
struct Rows {
  explicit Rows(const TensorView& tensor)
      : count(tensor.rank() == 1 ? 1 : static_cast<std::size_t>(tensor.shape()[0])),
        length(count == 0 ? 0 : tensor.size() / count),
        per_block(length > (1 << 18) ? 1 : round_up((1 << 15) / (length + 1) + 1, summed_together)) {}

  std::size_t blocks() const { return divide_up(count, per_block); }

  /// Calls `work(block, first row, rows)` on all cores.
  template <typename Work>
  void for_each_block(Work&& work) const {
    parallel_for(blocks(), count * length * sizeof(float), [&](std::size_t block) {
      const std::size_t first = block * per_block;
      work(block, first, std::min(per_block, count - first));
    });
  }

  std::size_t count;
  std::size_t length;
  std::size_t per_block;
};

/// Elements in C order as float32: in place if they lie so already, else in `scratch`.
std::span<const float> floats_of(const TensorView& tensor, std::size_t first, std::size_t count,
                                 std::vector<float>& scratch) {
  if (tensor.dtype() == DType::float32 && !tensor.reader() && tensor.contiguous() &&
      reinterpret_cast<std::uintptr_t>(tensor.data()) % alignof(float) == 0) {
    return {reinterpret_cast<const float*>(tensor.data()) + first, count};
  }
  scratch.resize(count);
  if (tensor.dtype() == DType::float32) {
    tensor.read(first * sizeof(float), std::as_writable_bytes(std::span(scratch)));
    return scratch;
  }
  const std::size_t size = info(tensor.dtype()).size();
  std::vector<std::byte> raw(count * size);
  tensor.read(first * size, raw);
  std::array<double, 1024> wide{};
  for (std::size_t done = 0; done < count; done += wide.size()) {
    const std::span<double> part = std::span(wide).first(std::min(wide.size(), count - done));
    decode(tensor.dtype(), raw.data() + done * size, part);
    std::ranges::transform(part, scratch.data() + done, [](double x) { return static_cast<float>(x); });
  }
  return scratch;
}

/// Turns a float's bits into an integer that sorts as the float does, and back. Compilers vectorise the
/// extremes of integers but not of floats, and a NaN comes out as one of the extremes.
constexpr std::int32_t sortable(std::int32_t bits) {
  return bits ^ ((bits >> 31) & INT32_MAX);
}

std::pair<float, float> extremes(std::span<const float> row) {
  if (row.empty()) return {};
  std::int32_t low = INT32_MAX;
  std::int32_t high = INT32_MIN;
  for (const float x : row) {
    const std::int32_t key = sortable(std::bit_cast<std::int32_t>(x));
    low = std::min(low, key);
    high = std::max(high, key);
  }
  // Of +0 and -0, BigDL keeps whichever comes first.
  const auto value = [&](std::int32_t key) {
    const auto x = std::bit_cast<float>(sortable(key));
    return x == 0 ? *std::ranges::find(row, 0.0F) : x;
  };
  return {value(low), value(high)};
}

/// BigDL's floor(x / peak * 127 + 0.5) in float64, without its division. That formula gives every exact
/// half exactly, and for float32 inputs any other result lies at least 2^-34 from a half. So a nudge far
/// smaller than that, and far larger than the rounding here, gives the same integers.
void quantize_row(std::span<const float> row, float peak, std::int8_t* __restrict out) {
  const double scale = peak == 0 ? 0 : 127.0 / peak;
  for (std::size_t i = 0; i < row.size(); ++i)
    out[i] = static_cast<std::int8_t>(static_cast<std::int32_t>(row[i] * scale + (128.5 + 0x1p-39)) - 128);
}

template <std::size_t Count>
void sum_rows(const float* rows, std::size_t length, float* out) {
  std::array<float, Count> sums{};
  for (std::size_t i = 0; i < length; ++i) {
    for (std::size_t row = 0; row < Count; ++row) sums[row] += rows[row * length + i];
  }
  std::ranges::copy(sums, out);
}

#ifdef __x86_64__
template <typename Work>
[[gnu::target("avx2"), gnu::flatten]] auto with_avx2(const Work& work) {
  return work();
}
#endif

/// Runs `work` as compiled for the widest vectors that this processor has.
template <typename Work>
auto vectorised(const Work& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  return work();
}

float peak_of(float min, float max) {
  return std::max(std::abs(min), std::abs(max));
}

float restored(std::int8_t value, float peak) {
  return static_cast<float>(value) / 127 * peak;
}

TensorView blank(DType dtype, const Dims& shape, bool torch) {
  TensorView tensor(allocate(element_count(shape) * info(dtype).size(), true), 0, dtype, shape);
  tensor.set_traits({.torch = torch});
  return tensor;
}

const TensorView& part_of(const Composite& composite, const std::string& name, DType dtype) {
  const Value* part = composite.parts.find(name);
  const TensorView* tensor = part != nullptr ? part->get_if<TensorView>() : nullptr;
  if (tensor == nullptr || tensor->dtype() != dtype || tensor->rank() == 0) {
    throw ArgumentError(cat("a ", rowwise_int8, " composite needs the part ", quote(name), ", of ",
                            info(dtype).name, " with at least one dimension"));
  }
  return *tensor;
}

std::vector<float> peaks_of(const Composite& composite, std::size_t rows) {
  const auto statistic = [&](const std::string& name) {
    const TensorView& part = part_of(composite, name, DType::float32);
    if (part.size() != rows) {
      throw ArgumentError(cat("a ", rowwise_int8, " composite has ", rows, " rows, and its ", quote(name),
                              " has ", part.size(), " elements"));
    }
    std::vector<float> values(rows);
    part.read(0, std::as_writable_bytes(std::span(values)));
    return values;
  };
  std::vector<float> peaks = statistic("min");
  std::ranges::transform(peaks, statistic("max"), peaks.begin(), peak_of);
  return peaks;
}

QuantizedMatrix measure(std::string name, const TensorView& tensor, const Composite& composite) {
  struct Totals {
    double worst = 0;
    double error = 0;
    double signal = 0;
  };
  const Rows rows(tensor);
  const std::vector<float> peaks = peaks_of(composite, rows.count);
  const auto values = part_of(composite, "values", DType::int8).span<const std::int8_t>();
  std::vector<Totals> blocks(rows.blocks());
  rows.for_each_block([&](std::size_t block, std::size_t first, std::size_t count) {
    std::vector<float> scratch;
    const float* x = floats_of(tensor, first * rows.length, count * rows.length, scratch).data();
    Totals totals;
    for (std::size_t row = first; row < first + count; ++row) {
      for (const std::int8_t value : values.subspan(row * rows.length, rows.length)) {
        const double original = *x++;
        const double error = std::abs(original - restored(value, peaks[row]));
        totals = {std::max(totals.worst, error), totals.error + error * error,
                  totals.signal + original * original};
      }
    }
    blocks[block] = totals;
  });
  Totals all;
  for (const Totals& block : blocks)
    all = {std::max(all.worst, block.worst), all.error + block.error, all.signal + block.signal};
  return {std::move(name), tensor.shape(),
          tensor.nbytes(), tensor.size() + 3 * sizeof(float) * rows.count,
          all.worst,       all.signal > 0 ? std::sqrt(all.error / all.signal) : 0};
}

using NamedSlots = std::vector<std::pair<std::string, Value*>>;

void find_matrices(const Value& value, const std::string& name, bool root, NamedSlots& found) {
  const std::string prefix = root ? "" : name + "/";
  if (const auto* tensor = value.get_if<TensorView>()) {
    if (tensor->rank() >= 2 && tensor->size() > 0 && is_wide_float(tensor->dtype()))
      found.emplace_back(name, const_cast<Value*>(&value));
  } else if (const std::vector<Value>* items = items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) find_matrices((*items)[i], cat(prefix, i), false, found);
  } else if (const auto* dict = value.get_if<Dict>()) {
    for (const Member& member : dict->members)
      find_matrices(member.value, prefix + key_text(member.key), false, found);
  }
}

}  // namespace

Composite quantize(const TensorView& tensor) {
  if (!is_wide_float(tensor.dtype()) || tensor.rank() == 0) {
    throw ArgumentError(cat("cannot quantise ", info(tensor.dtype()).name, " of shape ",
                            shape_text(tensor.shape()),
                            "; it takes floats of 16 bits or more, with at least one dimension"));
  }
  const Rows rows(tensor);
  const bool torch = tensor.traits().torch;
  const Dims each_row{static_cast<std::int64_t>(rows.count)};
  const TensorView values = blank(DType::int8, tensor.shape(), torch);
  const TensorView max = blank(DType::float32, each_row, torch);
  const TensorView min = blank(DType::float32, each_row, torch);
  const TensorView sum = blank(DType::float32, each_row, torch);
  std::int8_t* const out = values.span<std::int8_t>().data();
  float* const maxima = max.span<float>().data();
  float* const minima = min.span<float>().data();
  float* const sums = sum.span<float>().data();

  rows.for_each_block([&](std::size_t /*block*/, std::size_t first, std::size_t count) {
    std::vector<float> scratch;
    const std::span<const float> block = floats_of(tensor, first * rows.length, count * rows.length, scratch);
    for (std::size_t i = 0; i < count; ++i) {
      const std::span<const float> row = block.subspan(i * rows.length, rows.length);
      const auto [low, high] = vectorised([&] { return extremes(row); });
      if (!std::isfinite(low) || !std::isfinite(high)) {
        throw ArgumentError(
            cat("cannot quantise row ", first + i,
                ": it holds NaN, or a value that is infinite as float32; replace those first"));
      }
      minima[first + i] = low;
      maxima[first + i] = high;
      const float peak = peak_of(low, high);
      vectorised([&] { quantize_row(row, peak, out + (first + i) * rows.length); });
    }
    std::size_t i = 0;
    for (; i + summed_together <= count; i += summed_together)
      sum_rows<summed_together>(block.data() + i * rows.length, rows.length, sums + first + i);
    for (; i < count; ++i) sum_rows<1>(block.data() + i * rows.length, rows.length, sums + first + i);
  });
  return {std::string(rowwise_int8), {{"values", values}, {"max", max}, {"min", min}, {"sum", sum}}, {}};
}

TensorView dequantize(const Composite& composite) {
  if (composite.kind != rowwise_int8)
    throw ArgumentError(
        cat("cannot dequantise a ", quote(composite.kind), " composite, only ", rowwise_int8));
  const TensorView& given = part_of(composite, "values", DType::int8);
  const Rows rows(given);
  const std::vector<float> peaks = peaks_of(composite, rows.count);
  const TensorView values = given.contiguous() && !given.reader() ? given : given.clone();
  TensorView result = blank(DType::float32, values.shape(), given.traits().torch);
  const std::int8_t* const in = values.span<const std::int8_t>().data();
  float* const out = result.span<float>().data();
  rows.for_each_block([&](std::size_t /*block*/, std::size_t first, std::size_t count) {
    for (std::size_t row = first; row < first + count; ++row) {
      std::transform(in + row * rows.length, in + (row + 1) * rows.length, out + row * rows.length,
                     [peak = peaks[row]](std::int8_t value) { return restored(value, peak); });
    }
  });
  return result;
}

std::vector<QuantizedMatrix> quantize_matrices(Value& tree) {
  NamedSlots slots;
  find_matrices(tree, "", true, slots);
  std::vector<const TensorView*> leaves;
  std::uint64_t total = 0;
  for (const auto& [name, slot] : slots)
    add_saturating(total, leaves.emplace_back(&slot->as<TensorView>())->nbytes());
  const std::vector<std::uint32_t> distinct = arrange(leaves).tensor_of_leaf;

  std::vector<Composite> made;
  std::vector<QuantizedMatrix> report;
  std::uint64_t done = 0;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    report_progress({"quantising", done += leaves[i]->nbytes(), total});
    if (distinct[i] < made.size()) {
      for (Member& part : made[distinct[i]].parts.members) {
        auto& tensor = part.value.as<TensorView>();
        Buffer buffer = tensor.buffer();
        buffer.shared = true;
        const TensorTraits traits = tensor.traits();
        (tensor = TensorView(std::move(buffer), 0, tensor.dtype(), tensor.shape())).set_traits(traits);
      }
      continue;
    }
    try {
      made.push_back(quantize(*leaves[i]));
    } catch (const ArgumentError& error) {
      throw ArgumentError(cat("in ", quote(slots[i].first), ", ", error.what()));
    }
    report.push_back(measure(slots[i].first, *leaves[i], made.back()));
  }
  for (std::size_t i = 0; i < slots.size(); ++i) *slots[i].second = made[distinct[i]];
  return report;
}

}  // namespace mstore
