#include "tensor/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/report.hpp"
#include "tensor/numbers.hpp"

namespace mstore {
namespace {

constexpr std::size_t histogram_bins = 12;

/// Visits each element's value, or its magnitude if it is complex.
template <typename Visit>
void for_each_value(const TensorView& tensor, Visit&& visit) {
  const bool complex = component_count(tensor.dtype()) == 2;
  for (NumberReader reader(tensor); reader.next(); report_progress({"reading values"})) {
    const std::span<const double> values = reader.components();
    for (std::size_t i = 0; i < values.size(); i += complex ? 2 : 1)
      visit(complex ? std::hypot(values[i], values[i + 1]) : values[i]);
  }
}

}  // namespace

TensorStats compute_stats(const TensorView& tensor) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  TensorStats stats{
      .min = infinity, .max = -infinity, .histogram = std::vector<std::uint64_t>(histogram_bins)};
  // Each value is scaled first, so that the sum of large ones cannot overflow.
  const double weight = 1.0 / static_cast<double>(std::max<std::uint64_t>(tensor.size(), 1));
  for_each_value(tensor, [&](double value) {
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? stats.nans : stats.infinities);
      return;
    }
    stats.min = std::min(stats.min, value);
    stats.max = std::max(stats.max, value);
    stats.mean += value * weight;
  });
  const std::uint64_t finite = tensor.size() - stats.nans - stats.infinities;
  if (finite == 0) {
    stats.min = stats.max = stats.mean = std::numeric_limits<double>::quiet_NaN();
    return stats;
  }
  stats.mean = std::clamp(stats.mean / (static_cast<double>(finite) * weight), stats.min, stats.max);
  const double half_range = stats.max / 2 - stats.min / 2;
  for_each_value(tensor, [&](double value) {
    if (!std::isfinite(value)) return;
    const double position = half_range > 0 ? (value / 2 - stats.min / 2) / half_range : 0;
    ++stats.histogram[std::min(static_cast<std::size_t>(position * histogram_bins), histogram_bins - 1)];
  });
  return stats;
}

ChangeSize measure_change(const TensorView& before, const TensorView& after) {
  ChangeSize change{.elements = before.size()};
  const std::size_t parts = component_count(before.dtype());
  const DTypeInfo& type = info(before.dtype());
  // A double cannot tell all 64-bit integers apart.
  const bool by_bits = before.dtype() == after.dtype() && !type.packed();
  double squared_change = 0;
  double squared_before = 0;
  NumberReader left(before);
  for (NumberReader right(after); left.next() && right.next(); report_progress({"comparing"})) {
    for (std::size_t i = 0; i < left.components().size() / parts; ++i) {
      double squared = 0;
      bool differs = by_bits && std::memcmp(&left.bytes()[i * type.size()], &right.bytes()[i * type.size()],
                                            type.size()) != 0;
      for (std::size_t k = i * parts; k < (i + 1) * parts; ++k) {
        const double a = left.components()[k];
        const double b = right.components()[k];
        if (std::isfinite(a)) squared_before += a * a;
        if (a == b || (std::isnan(a) && std::isnan(b))) continue;
        differs = true;
        squared += (a - b) * (a - b);
      }
      if (!differs) continue;
      ++change.changed_elements;
      squared_change += squared;
      change.max_abs = std::isnan(squared) ? squared : std::max(change.max_abs, std::sqrt(squared));
    }
  }
  change.relative = squared_change == 0 ? 0 : std::sqrt(squared_change / squared_before);
  return change;
}

}  // namespace mstore
