#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>

#include "coding/coding.hpp"
#include "coding/deltas.hpp"
#include "coding/format.hpp"
#include "coding/paths.hpp"

namespace mstore::coding {
namespace {

/// Totals over the residuals of a sample.
struct ResidualTotals {
  std::size_t zeros = 0;
  std::size_t bits = 0;
};

/// Chooses a chunk's coding. Samples rule out what cannot pay, and what is left is tried.
class Encoder {
 public:
  Encoder(const Job& job, DType dtype, std::span<const std::byte> chunk)
      : job_(job),
        chunk_(chunk),
        sample_(chunk.data(), job.count, job.element.width),
        search_(job.element.is_float() || dtype == DType::int8 ? Search::nothing : Search::repeats) {
    plan_alone();
  }

  /// `alone` never gives less. A delta below this needs no rival, and yet is sure to be the smaller.
  std::size_t least_alone() const {
    return static_cast<std::size_t>(std::popcount(raw_planes_)) * job_.count;
  }

  std::optional<std::size_t> alone(std::span<std::byte> out) const {
    if (least_alone() >= out.size()) return std::nullopt;
    StreamWriter writer = begin(alone_, out);
    if (alone_ == Coding::plain) {
      writer.stream(chunk_, search_);
    } else if (alone_ == Coding::planes) {
      writer.array(chunk_.data(), job_.count, job_.element.width, job_.kernels.split_elements, search_,
                   raw_planes_);
    } else {
      write_sparse(job_, chunk_.data(), nullptr, job_.count, search_, writer);
    }
    return size_of(writer);
  }

  std::optional<std::size_t> delta(const std::byte* base, std::span<std::byte> out) const {
    const Sample of_base(base, job_.count, job_.element.width);
    const std::size_t count = sample_.count();
    const ResidualTotals own = totals(sample_.data(), of_base.data(), count);
    if (4 * own.zeros >= 3 * count) {
      StreamWriter writer = begin(Coding::sparse, out);
      if (write_sparse(job_, chunk_.data(), base, job_.count / 8, Search::nothing, writer))
        return size_of(writer);
    } else if (count > 2 * Sample::stretch) {
      // A base that is hardly nearer than its own elements from elsewhere is a stranger.
      const std::size_t others = count - Sample::stretch;
      const ResidualTotals by_chance =
          totals(sample_.data(), of_base.data() + Sample::stretch * job_.element.width, others);
      if ((own.bits + count / 2) * others > by_chance.bits * count) return std::nullopt;
    }
    StreamWriter writer = begin(Coding::grouped, out);
    write_grouped(job_, chunk_.data(), base, of_base, writer);
    return size_of(writer);
  }

 private:
  void plan_alone() {
    const unsigned width = job_.element.width;
    const std::size_t count = sample_.count();
    std::byte planes[Sample::most * 8];
    job_.kernels.split_elements(sample_.data(), count, planes);
    for (unsigned k = 0; k < width; ++k)
      raw_planes_ |= unsigned{texture_of({planes + k * count, count}) == Texture::random} << k;
    if (width == 1) {
      alone_ = Coding::plain;
      if (raw_planes_ != 0) return;
    } else if (raw_planes_ != 0) {
      // So many zeros would have shown in every plane.
      return;
    }
    // Huffman coding spends a bit on a zero in each plane.
    const std::size_t zeros = totals(sample_.data(), nullptr, count).zeros;
    if (8 * zeros >= (width == 1 ? 7 : 1) * count) alone_ = Coding::sparse_on_zeros;
  }

  ResidualTotals totals(const std::byte* elements, const std::byte* base, std::size_t count) const {
    std::uint8_t lengths[Sample::most];
    job_.kernels.bit_lengths(elements, base, count, lengths);
    return {static_cast<std::size_t>(std::count(lengths, lengths + count, 0)),
            std::accumulate(lengths, lengths + count, std::size_t{0})};
  }

  StreamWriter begin(Coding coding, std::span<std::byte> out) const {
    StreamWriter writer(out, job_.scratch);
    writer.byte(static_cast<std::uint8_t>(coding));
    if (coding != Coding::plain) {
      writer.byte(job_.element.stored());
      writer.bytes(chunk_.subspan(job_.size()));
    }
    return writer;
  }

  static std::optional<std::size_t> size_of(const StreamWriter& writer) {
    return writer.fits() ? std::optional(writer.size()) : std::nullopt;
  }

  const Job& job_;
  std::span<const std::byte> chunk_;
  Sample sample_;
  Search search_;
  Coding alone_ = Coding::planes;
  unsigned raw_planes_ = 0;
};

}  // namespace

Coded encode_with(KernelSet& kernels, DType dtype, std::span<const std::byte> chunk,
                  std::span<const std::byte> base, std::span<std::byte> out) {
  const Element element = Element::of(dtype);
  if (chunk.size() < element.width || chunk.size() > longest_chunk || out.size() < chunk.size()) return {};
  out = out.first(chunk.size() - 1);
  const Scratch::Loan scratch = Scratch::borrow();
  const Job job{element, chunk.size() / element.width, kernels(element.width, element.is_float()), *scratch};
  const Encoder encoder(job, dtype, chunk);

  const auto delta = base.size() == chunk.size() ? encoder.delta(base.data(), out) : std::nullopt;
  if (!delta) {
    const auto alone = encoder.alone(out);
    return alone ? Coded{Form::alone, *alone} : Coded{};
  }
  if (*delta > encoder.least_alone()) {
    std::byte* rival = scratch->rival.at_least(*delta);
    if (const auto alone = encoder.alone({rival, *delta})) {
      std::memcpy(out.data(), rival, *alone);
      return {Form::alone, *alone};
    }
  }
  return {Form::delta, *delta};
}

Coded encode(DType dtype, std::span<const std::byte> chunk, std::span<const std::byte> base,
             std::span<std::byte> out) {
  return encode_with(fastest_kernels(), dtype, chunk, base, out);
}

}  // namespace mstore::coding
