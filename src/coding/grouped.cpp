#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "coding/deltas.hpp"

namespace mstore::coding {
namespace {

/// A group of fewer elements does not earn its headers and tables.
constexpr std::size_t smallest_group = 1024;

Grouping grouping_of(Element element, std::size_t lowest, std::size_t groups) {
  return {static_cast<std::uint16_t>(2U << element.exponent_bits), static_cast<unsigned>(lowest),
          static_cast<unsigned>(groups)};
}

/// The rare exponents at each end share a group.
Grouping choose_grouping(const Job& job, const Sample& of_base) {
  const Element element = job.element;
  if (!element.is_float() || job.count < 2 * smallest_group) return grouping_of(element, 0, 1);
  std::uint16_t seen[1 << Element::most_exponent_bits] = {};
  for (std::size_t i = 0; i < of_base.count(); ++i) {
    const auto* end = reinterpret_cast<const std::uint8_t*>(of_base.data()) + (i + 1) * element.width;
    const unsigned top = end[-1] * 256U + (element.width > 1 ? end[-2] : 0U);
    ++seen[top >> (15 - element.exponent_bits) & element.exponent_mask()];
  }
  const std::size_t rare = std::max(of_base.count() * smallest_group / job.count, of_base.count() / 64);
  std::size_t highest = element.exponent_mask();
  for (std::size_t above = seen[highest]; above < rare;) above += seen[--highest];
  // Zeros are far below the rest, and should not stretch the range.
  std::size_t lowest = 0;
  for (std::size_t below = 0; lowest < highest && below < rare;) below += seen[++lowest];
  if (seen[0] >= rare && lowest > 0) --lowest;
  if (highest - lowest >= few_groups) {
    const std::size_t merged = std::accumulate(seen, seen + highest + 2 - few_groups, std::size_t{0});
    if (merged <= of_base.count() / 12) lowest = highest + 1 - few_groups;
  }
  const std::size_t groups = std::min<std::size_t>(highest - lowest + 1, most_groups);
  return grouping_of(element, highest + 1 - groups, groups);
}

}  // namespace

void write_grouped(const Job& job, const std::byte* elements, const std::byte* base, const Sample& of_base,
                   StreamWriter& writer) {
  const unsigned width = job.element.width;
  const Grouping grouping = choose_grouping(job, of_base);
  std::uint32_t sizes[most_groups] = {};
  if (grouping.groups == 1) {
    sizes[0] = static_cast<std::uint32_t>(job.count);
  } else {
    for (std::size_t first = 0; first < job.count; first += tile_size) {
      job.kernels.count_groups(base + first * width, std::min(tile_size, job.count - first), grouping, sizes);
    }
  }

  std::uint32_t next[most_groups] = {};
  std::exclusive_scan(sizes, sizes + grouping.groups, next, std::uint32_t{0});
  std::byte* sorted = job.scratch.residuals.at_least(job.size());
  for (std::size_t first = 0; first < job.count; first += tile_size) {
    job.kernels.sort(elements + first * width, base + first * width, std::min(tile_size, job.count - first),
                     grouping, next, sorted);
  }

  writer.number(grouping.lowest);
  writer.number(grouping.groups);
  for (unsigned group = 0; group < grouping.groups; ++group) {
    writer.number(sizes[group]);
    writer.array(sorted, sizes[group], width, job.kernels.split, Search::nothing);
    sorted += std::size_t{sizes[group]} * width;
  }
}

bool read_grouped(const Job& job, StreamReader& reader, const std::byte* base, std::byte* elements) {
  const unsigned width = job.element.width;
  const std::size_t exponents = job.element.exponent_mask() + 1;
  const auto lowest = reader.number(exponents - 1);
  if (!lowest) return false;
  const auto groups = reader.number(std::min<std::size_t>(most_groups, exponents - *lowest));
  if (!groups || *groups == 0) return false;

  // With the wrong base, a tile may read this far past its group's end before that is noticed.
  std::byte* sorted = job.scratch.residuals.at_least(job.size() + tile_size * width);
  std::uint32_t next[most_groups] = {};
  std::uint32_t ends[most_groups];
  std::size_t total = 0;
  for (std::size_t group = 0; group < *groups; ++group) {
    const auto size = reader.number(job.count - total);
    if (!size || !reader.array(sorted + total * width, *size, width, job.kernels.join)) return false;
    next[group] = static_cast<std::uint32_t>(total);
    total += *size;
    ends[group] = static_cast<std::uint32_t>(total);
  }
  if (total != job.count) return false;

  const Grouping grouping = grouping_of(job.element, *lowest, *groups);
  for (std::size_t first = 0; first < job.count; first += tile_size) {
    job.kernels.unsort(sorted, base + first * width, std::min(tile_size, job.count - first), grouping, next,
                       elements + first * width);
    for (std::size_t group = 0; group < *groups; ++group) {
      if (next[group] > ends[group]) return false;
    }
  }
  return true;
}

}  // namespace mstore::coding
