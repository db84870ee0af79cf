#include "coding/kernels.hpp"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// These loops are written for the compiler to vectorise.
namespace mstore::coding {
namespace {

using In = Kernels::In;
using Out = Kernels::Out;
using std::size_t;

template <typename T>
T load(In from, size_t index) {
  T value;
  __builtin_memcpy(&value, from + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store(Out to, size_t index, T value) {
  __builtin_memcpy(to + index * sizeof(T), &value, sizeof(T));
}

/// May point past the end.
void prefetch(In start, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(start) + offset));
}

/// A bit for each of 64 bytes that are 0 or 255.
std::uint64_t bits_of(const std::uint8_t* flags) {
  std::uint64_t bits = 0;
#if defined(__AVX2__)
  for (unsigned half = 0; half < 2; ++half) {
    const __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(flags) + half);
    bits |= std::uint64_t{static_cast<std::uint32_t>(_mm256_movemask_epi8(bytes))} << (32 * half);
  }
#else
  for (unsigned word = 0; word < 8; ++word) {
    const std::uint64_t own_bits =
        load<std::uint64_t>(reinterpret_cast<In>(flags), word) & 0x8040201008040201;
    bits |= (own_bits * 0x0101010101010101 >> 56) << (8 * word);
  }
#endif
  return bits;
}

constexpr size_t batch = 64;

/// Gives a batch of elements their places, as `next[group]++` would. False if this path has no quicker way.
bool find_places([[maybe_unused]] const std::uint8_t* groups, [[maybe_unused]] unsigned group_count,
                 [[maybe_unused]] std::uint32_t* next, [[maybe_unused]] std::uint32_t* places) {
#if defined(__AVX2__)
  static_assert(few_groups == 8);
  if (group_count > few_groups) return false;
  const __m256i nibble = _mm256_set1_epi32(15);
  const __m256i nibbles = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
  __m256i starts = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(next));
  for (size_t i = 0; i < batch; i += 8) {
    const __m256i group = _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(groups + i)));
    // Each group has 4 bits of a lane, so one running sum counts the members of all eight.
    const __m256i shift = _mm256_slli_epi32(group, 2);
    const __m256i own = _mm256_sllv_epi32(_mm256_set1_epi32(1), shift);
    __m256i sums = _mm256_add_epi32(own, _mm256_slli_si256(own, 4));
    sums = _mm256_add_epi32(sums, _mm256_slli_si256(sums, 8));
    sums = _mm256_add_epi32(sums, _mm256_shuffle_epi32(_mm256_permute2x128_si256(sums, sums, 0x08), 0xFF));
    const __m256i earlier = _mm256_and_si256(_mm256_srlv_epi32(_mm256_sub_epi32(sums, own), shift), nibble);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(places + i),
                        _mm256_add_epi32(earlier, _mm256_permutevar8x32_epi32(starts, group)));
    const __m256i totals = _mm256_permutevar8x32_epi32(sums, _mm256_set1_epi32(7));
    starts = _mm256_add_epi32(starts, _mm256_and_si256(_mm256_srlv_epi32(totals, nibbles), nibble));
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(next), starts);
  return true;
#else
  return false;
#endif
}

GapTotals total_gaps(In gaps, size_t size) {
  GapTotals totals;
  for (size_t i = 0; i < size; ++i) {
    const unsigned gap = load<std::uint8_t>(gaps, i);
    totals.changes += gap != long_gap;
    totals.reach += gap;
  }
  totals.reach += totals.changes;
  return totals;
}

template <typename T, typename Signed, bool IsFloat>
struct Loops {
  static constexpr unsigned width = sizeof(T);

  static T sign_spread(T value) { return static_cast<T>(static_cast<Signed>(value) >> (8 * width - 1)); }
  /// Its own inverse.
  static T ordered(T value) { return IsFloat ? static_cast<T>(value ^ sign_spread(value) >> 1) : value; }
  static T residual(T value, T base) {
    const auto difference = static_cast<T>(ordered(value) - ordered(base));
    return static_cast<T>(static_cast<T>(difference << 1) ^ sign_spread(difference));
  }
  static T restored(T residual, T base) {
    const auto difference = static_cast<T>(residual >> 1 ^ static_cast<T>(T{0} - (residual & 1U)));
    return ordered(static_cast<T>(ordered(base) + difference));
  }
  // For floats, these come to a rotation.
  static T residual_on_zero(T value) {
    return IsFloat ? static_cast<T>(value << 1 | value >> (8 * width - 1)) : residual(value, 0);
  }
  static T restored_on_zero(T value) {
    return IsFloat ? static_cast<T>(value >> 1 | value << (8 * width - 1)) : restored(value, 0);
  }

  template <bool OnZero>
  static void split(In __restrict from, size_t count, Out __restrict planes) {
    for (size_t i = 0; i < count; ++i) {
      const T value = OnZero ? residual_on_zero(load<T>(from, i)) : load<T>(from, i);
      for (unsigned k = 0; k < width; ++k) planes[k * count + i] = static_cast<std::byte>(value >> (8 * k));
    }
  }

  template <bool OnZero>
  static void join(const In* planes, size_t count, Out __restrict to) {
    In plane[width];
    for (unsigned k = 0; k < width; ++k) plane[k] = planes[k];
    for (size_t i = 0; i < count; ++i) {
      T value = 0;
      for (unsigned k = 0; k < width; ++k) value |= static_cast<T>(static_cast<T>(plane[k][i]) << (8 * k));
      store(to, i, OnZero ? restored_on_zero(value) : value);
    }
  }

  static std::uint64_t differing(In elements, In base, size_t count) {
    alignas(32) std::uint8_t flags[64];
    if (count == 64) {
      for (size_t i = 0; i < 64; ++i) flags[i] = load<T>(elements, i) != load<T>(base, i) ? 255 : 0;
    } else {
      for (size_t i = 0; i < 64; ++i)
        flags[i] = i < count && load<T>(elements, i) != load<T>(base, i) ? 255 : 0;
    }
    return bits_of(flags);
  }

  static Changes find_changes(In elements, In base, size_t count, size_t most, Out gaps, Out residuals) {
    static constexpr std::byte zeros[64 * width] = {};
    Changes found;
    size_t passed = 0;
    for (size_t first = 0; first < count && found.count <= most; first += 64) {
      const In here = elements + first * width;
      const In there = base != nullptr ? base + first * width : zeros;
      for (auto bits = differing(here, there, count - first < 64 ? count - first : 64); bits != 0;
           bits &= bits - 1) {
        const auto i = static_cast<size_t>(__builtin_ctzll(bits));
        size_t gap = first + i - passed;
        for (; gap >= long_gap; gap -= long_gap) gaps[found.gaps++] = std::byte{long_gap};
        gaps[found.gaps++] = static_cast<std::byte>(gap);
        store(residuals, found.count++, residual(load<T>(here, i), load<T>(there, i)));
        passed = first + i + 1;
      }
    }
    return found;
  }

  static void apply_changes(In gaps, size_t size, In residuals, Out elements) {
    size_t at = 0;
    size_t used = 0;
    for (size_t i = 0; i < size; ++i) {
      const unsigned gap = load<std::uint8_t>(gaps, i);
      at += gap;
      if (gap == long_gap) continue;
      store(elements, at, restored(load<T>(residuals, used++), load<T>(elements, at)));
      ++at;
    }
  }

  static void find_groups(In __restrict base, size_t count, const Grouping& grouping,
                          std::uint8_t* __restrict groups) {
    // In 16-bit lanes, where a multiplication stands in for a shift that the compiler would widen.
    const std::uint16_t scale = grouping.exponent_scale;
    const auto lowest = static_cast<std::uint16_t>(grouping.lowest);
    const auto highest = static_cast<std::uint16_t>(grouping.lowest + grouping.groups - 1);
    for (size_t i = 0; i < count; ++i) {
      const T value = load<T>(base, i);
      const auto top = static_cast<std::uint16_t>(
          (width == 1 ? value << 8 : value >> (width > 2 ? 8 * width - 16 : 0)) & 0x7FFF);
      auto exponent = static_cast<std::uint16_t>(std::uint32_t{top} * scale >> 16);
      exponent = exponent < lowest ? lowest : exponent;
      exponent = exponent > highest ? highest : exponent;
      groups[i] = static_cast<std::uint8_t>(exponent - lowest);
    }
  }

  static void count_groups(In base, size_t count, const Grouping& grouping, std::uint32_t* sizes) {
    alignas(32) std::uint8_t groups[tile_size];
    find_groups(base, count, grouping, groups);
    for (size_t i = count; i < tile_size; ++i) groups[i] = most_groups;
    // A pass for each group beats one pass that increments in memory, as neighbours often share a group.
    const auto group_count = static_cast<std::uint8_t>(grouping.groups);
    for (std::uint8_t group = 0; group < group_count; ++group) {
      std::uint8_t lanes[32] = {};
      static_assert(tile_size / 32 < 256);
      for (size_t i = 0; i < tile_size; i += 32) {
#pragma GCC unroll 1
        for (size_t k = 0; k < 32; ++k)
          lanes[k] = static_cast<std::uint8_t>(lanes[k] + (groups[i + k] == group));
      }
      std::uint32_t size = 0;
      for (const std::uint8_t lane : lanes) size += lane;
      sizes[group] += size;
    }
  }

  /// Memory would be idle during these moves, so it fetches the next tile.
  template <typename Move>
  static void for_each_place(const std::uint8_t* groups, size_t count, unsigned group_count,
                             std::uint32_t* next, In elements, In base, Move move) {
    size_t i = 0;
    for (; i + batch <= count; i += batch) {
      for (size_t offset = 0; offset < batch * width; offset += 64) {
        prefetch(elements, (i + tile_size) * width + offset);
        prefetch(base, (i + tile_size) * width + offset);
      }
      if (std::uint32_t places[batch]; find_places(groups + i, group_count, next, places)) {
#pragma GCC unroll 16
        for (size_t k = 0; k < batch; ++k) move(i + k, places[k]);
      } else {
#pragma GCC unroll 16
        for (size_t k = 0; k < batch; ++k) move(i + k, next[groups[i + k]]++);
      }
    }
    for (; i < count; ++i) move(i, next[groups[i]]++);
  }

  static void sort(In elements, In base, size_t count, const Grouping& grouping, std::uint32_t* next,
                   Out sorted) {
    alignas(32) T tile[tile_size];
    for (size_t i = 0; i < count; ++i) tile[i] = residual(load<T>(elements, i), load<T>(base, i));
    if (grouping.groups == 1) {
      __builtin_memcpy(sorted + size_t{*next} * width, tile, count * width);
      *next += static_cast<std::uint32_t>(count);
      return;
    }
    alignas(32) std::uint8_t groups[tile_size];
    find_groups(base, count, grouping, groups);
    for_each_place(groups, count, grouping.groups, next, elements, base,
                   [&](size_t i, size_t place) { store(sorted, place, tile[i]); });
  }

  static void unsort(In sorted, In base, size_t count, const Grouping& grouping, std::uint32_t* next,
                     Out elements) {
    alignas(32) T tile[tile_size];
    if (grouping.groups == 1) {
      __builtin_memcpy(tile, sorted + size_t{*next} * width, count * width);
      *next += static_cast<std::uint32_t>(count);
    } else {
      alignas(32) std::uint8_t groups[tile_size];
      find_groups(base, count, grouping, groups);
      for_each_place(groups, count, grouping.groups, next, elements, base,
                     [&](size_t i, size_t place) { tile[i] = load<T>(sorted, place); });
    }
    for (size_t i = 0; i < count; ++i) store(elements, i, restored(tile[i], load<T>(base, i)));
  }

  static void bit_lengths(In elements, In base, size_t count, std::uint8_t* lengths) {
    for (size_t i = 0; i < count; ++i) {
      const std::uint64_t value = residual(load<T>(elements, i), base != nullptr ? load<T>(base, i) : T{0});
      lengths[i] = static_cast<std::uint8_t>(64 - __builtin_clzll(value | 1) - (value == 0));
    }
  }

  static constexpr Kernels table{split<false>, join<false>, split<true>,   join<true>,
                                 find_changes, total_gaps,  apply_changes, count_groups,
                                 sort,         unsort,      bit_lengths};
};

template <bool IsFloat>
const Kernels& of_width(unsigned width) {
  switch (width) {
    case 1: return Loops<std::uint8_t, std::int8_t, IsFloat>::table;
    case 2: return Loops<std::uint16_t, std::int16_t, IsFloat>::table;
    case 4: return Loops<std::uint32_t, std::int32_t, IsFloat>::table;
    default: return Loops<std::uint64_t, std::int64_t, IsFloat>::table;
  }
}

}  // namespace

const Kernels& MSTORE_CODING_KERNELS(unsigned width, bool is_float) {
  return is_float ? of_width<true>(width) : of_width<false>(width);
}

}  // namespace mstore::coding
