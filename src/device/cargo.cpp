#include "device/cargo.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"

namespace mstore::device {
namespace {

void give_positions(Cargo& cargo) {
  for (Piece& piece : cargo.small) {
    piece.position = cargo.extent;
    cargo.extent += piece.length;
  }
  for (Piece& piece : cargo.large) {
    piece.position = round_up(cargo.extent, piece_alignment);
    cargo.extent = piece.position + piece.length;
  }
}

}  // namespace

std::vector<Cargo> pack(std::span<const Piece> ranges, const RingShape& shape) {
  std::vector<Cargo> cargoes;
  // What the last cargo's pieces take, the large ones with their padding.
  std::uint64_t small_bytes = 0;
  std::uint64_t large_bytes = shape.buffer_size;
  for (Piece rest : ranges) {
    const bool small = rest.length <= std::min(shape.largest_small, shape.buffer_size);
    while (rest.length > 0) {
      const std::uint64_t room =
          shape.buffer_size - large_bytes - (small ? small_bytes : round_up(small_bytes, piece_alignment));
      if (small ? room < rest.length : room == 0) {
        cargoes.emplace_back();
        small_bytes = large_bytes = 0;
        continue;
      }
      const std::uint64_t taken = std::min(rest.length, room);
      Cargo& cargo = cargoes.back();
      (small ? cargo.small : cargo.large).push_back({rest.array, rest.offset, taken});
      (small ? small_bytes : large_bytes) += small ? taken : round_up(taken, piece_alignment);
      cargo.bytes += taken;
      rest.offset += taken;
      rest.length -= taken;
    }
  }
  for (Cargo& cargo : cargoes) give_positions(cargo);
  return cargoes;
}

}  // namespace mstore::device
