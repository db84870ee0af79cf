#include "model/grouping.hpp"

#include <algorithm>
#include <numeric>

#include "base/report.hpp"

namespace mstore {
namespace {

using Indexes = std::span<const std::uint32_t>;

/// Tensors that must stay together, and how many bytes they cover between them.
struct Piece {
  std::vector<std::uint32_t> members;
  std::uintptr_t begin = UINTPTR_MAX;
  std::uintptr_t end = 0;
  std::uint64_t covered = 0;
  /// Null if the members lie in several buffers.
  const void* buffer = nullptr;

  bool solid() const { return covered == end - begin; }

  void absorb(const Piece& other) {
    buffer = members.empty() || buffer == other.buffer ? other.buffer : nullptr;
    members.insert(members.end(), other.members.begin(), other.members.end());
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
    covered += other.covered;
  }
};

class Grouper {
 public:
  explicit Grouper(std::span<const Occupant> occupants) : occupants_(occupants) {}

  /// `candidates` are in order of address.
  void add(Indexes candidates) {
    for (std::size_t first = 0, last = 0; first < candidates.size(); first = last) {
      std::uintptr_t end = footprint(candidates[first]).end();
      const void* buffer = buffer_of(candidates[first]);
      for (last = first + 1; last < candidates.size(); ++last) {
        const Footprint& next = footprint(candidates[last]);
        if (next.begin() > end) break;
        // Separate buffers that merely touch are the common case, and have nothing to examine.
        const bool touches_another = next.begin() == end && buffer_of(candidates[last]) != buffer;
        if (touches_another && last == first + 1) break;
        end = std::max(end, next.end());
      }
      if (last - first > 1) add_cluster(candidates.subspan(first, last - first));
    }
  }

  std::vector<Group> take() { return std::move(groups_); }

 private:
  const Footprint& footprint(std::uint32_t index) const { return occupants_[index].footprint; }
  std::uintptr_t address(std::uint32_t index) const {
    return reinterpret_cast<std::uintptr_t>(occupants_[index].tensor->data());
  }
  std::uint64_t element_size(std::uint32_t index) const {
    return info(occupants_[index].tensor->dtype()).size();
  }
  const void* buffer_of(std::uint32_t index) const {
    const Buffer& buffer = occupants_[index].tensor->buffer();
    return buffer.identity != nullptr ? buffer.identity : buffer.data;
  }
  Piece piece_of(std::uint32_t index, std::uint64_t covered) const {
    return {{index}, footprint(index).begin(), footprint(index).end(), covered, buffer_of(index)};
  }

  void add_cluster(Indexes cluster) {
    std::vector<Piece> pieces;
    for (std::size_t first = 0, last = 0; first < cluster.size(); first = last) {
      std::uintptr_t end = footprint(cluster[first]).end();
      for (last = first + 1; last < cluster.size() && footprint(cluster[last]).begin() < end; ++last) {
        end = std::max(end, footprint(cluster[last]).end());
      }
      for (Piece& piece : split_overlapping(cluster.subspan(first, last - first), end)) {
        Piece* previous = pieces.empty() ? nullptr : &pieces.back();
        if (previous != nullptr && previous->end == piece.begin && previous->solid() && piece.solid() &&
            piece.buffer != nullptr && previous->buffer == piece.buffer) {
          previous->absorb(piece);
        } else {
          pieces.push_back(std::move(piece));
        }
      }
    }
    for (Piece& piece : pieces) emit(std::move(piece));
  }

  /// For tensors whose extents overlap. Those with gaps may yet share no byte.
  std::vector<Piece> split_overlapping(Indexes block, std::uintptr_t end) const {
    const bool all_solid = std::ranges::all_of(block, [&](std::uint32_t i) { return footprint(i).solid(); });
    Piece whole;
    if (all_solid || block.size() == 1) {
      for (const std::uint32_t index : block) whole.absorb(piece_of(index, 0));
      if (all_solid) whole.covered = whole.end - whole.begin;
      return {whole};
    }
    std::vector<Piece> pieces = connect_by_shared_bytes(block, end);
    for (const Piece& piece : pieces) whole.absorb(piece);
    if (whole.solid() && whole.buffer != nullptr) return {whole};
    return pieces;
  }

  /// Paints each tensor's runs onto a window that slides over the block, so that memory stays bounded.
  std::vector<Piece> connect_by_shared_bytes(Indexes block, std::uintptr_t end) const {
    const std::uintptr_t begin = footprint(block[0]).begin();
    std::uint64_t unit = 0;
    for (const std::uint32_t i : block)
      unit = std::gcd(std::gcd(unit, element_size(i)), footprint(i).begin() - begin);
    const int shift = std::countr_zero(unit);

    std::vector<std::size_t> parent(block.size());
    std::iota(parent.begin(), parent.end(), 0);
    const auto root = [&](std::size_t i) {
      while (parent[i] != i) i = parent[i] = parent[parent[i]];
      return i;
    };
    std::vector<std::uint64_t> covered(block.size());
    // Marks rise from window to window, which saves clearing the old ones.
    std::vector<std::uint64_t> marks(std::min<std::uint64_t>((end - begin) >> shift, 1 << 17));
    std::uint64_t first_mark = 1;
    std::vector<std::size_t> active;
    std::size_t next = 0;
    for (std::uintptr_t low = begin; low < end; low += marks.size() * unit, first_mark += block.size()) {
      const std::uintptr_t high = low + marks.size() * unit;
      while (next < block.size() && footprint(block[next]).begin() < high) active.push_back(next++);
      std::erase_if(active, [&](std::size_t i) { return footprint(block[i]).end() <= low; });
      for (const std::size_t i : active) {
        footprint(block[i]).for_each_run(low, high, [&](std::uintptr_t from, std::uintptr_t to) {
          for (std::uint64_t& mark : std::span(marks).subspan((from - low) >> shift, (to - from) >> shift)) {
            if (mark >= first_mark) {
              parent[root(mark - first_mark)] = root(i);
            } else {
              mark = first_mark + i;
              covered[i] += unit;
            }
          }
        });
      }
      report_progress({"examining views"});
    }

    std::vector<Piece> pieces(block.size());
    for (std::size_t i = 0; i < block.size(); ++i) pieces[root(i)].absorb(piece_of(block[i], covered[i]));
    std::erase_if(pieces, [](const Piece& piece) { return piece.members.empty(); });
    std::ranges::sort(pieces, {}, &Piece::begin);
    return pieces;
  }

  void emit(Piece piece) {
    if (piece.members.size() < 2) return;
    const std::uint32_t widest =
        std::ranges::max(piece.members, {}, [&](std::uint32_t i) { return element_size(i); });
    std::vector<std::uint32_t> aligned;
    std::vector<std::uint32_t> misaligned;
    for (const std::uint32_t i : piece.members) {
      ((address(i) - address(widest)) % element_size(i) == 0 ? aligned : misaligned).push_back(i);
    }
    if (misaligned.empty()) {
      const std::uint64_t padding = (piece.begin - address(widest)) % element_size(widest);
      groups_.push_back({std::move(aligned), piece.begin, piece.end, piece.solid(), padding});
      return;
    }
    // No padding aligns them all, so they part.
    for (std::vector<std::uint32_t>* part : {&aligned, &misaligned}) {
      std::ranges::stable_sort(*part, {}, [&](std::uint32_t i) { return footprint(i).begin(); });
      add(*part);
    }
  }

  std::span<const Occupant> occupants_;
  std::vector<Group> groups_;
};

}  // namespace

std::vector<Group> find_groups(std::span<const Occupant> occupants) {
  std::vector<std::pair<std::uintptr_t, std::uint32_t>> by_address;
  by_address.reserve(occupants.size());
  for (std::uint32_t i = 0; i < occupants.size(); ++i)
    by_address.emplace_back(occupants[i].footprint.begin(), i);
  std::ranges::sort(by_address);
  std::vector<std::uint32_t> order;
  order.reserve(occupants.size());
  for (const auto& item : by_address) order.push_back(item.second);

  Grouper grouper(occupants);
  grouper.add(order);
  return grouper.take();
}

}  // namespace mstore
