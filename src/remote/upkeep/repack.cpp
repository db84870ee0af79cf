#include "remote/upkeep/repack.hpp"

#include <algorithm>

#include "remote/pack_writer.hpp"
#include "remote/piece_reader.hpp"

namespace mstore::remote {

void Repacker::copy(std::span<const Piece> pieces, Stamp floor) {
  constexpr std::uint64_t batch_size = 64 << 20;
  // Another gc may have deleted those below its floor.
  std::erase_if(copies, [&](const auto& copy) { return copy.second.pack.stamp < floor; });
  std::vector<Piece> wanted;
  std::uint64_t total = 0;
  for (const Piece& piece : pieces) {
    if (!copies.contains(piece.place()) && !damaged_packs.contains(piece.pack))
      total += wanted.emplace_back(piece).length;
  }
  // Each byte counts once on its way down, and once on its way up.
  call_.begin("repacking", 2 * total);
  PackWriter writer(call_, backend_);
  writer.set_floor(floor);
  writer.expect(total);

  std::map<Piece::Place, Piece> added;
  for (std::size_t next = 0; next < wanted.size();) {
    PieceReader reader;
    for (std::uint64_t bytes = 0; next < wanted.size() && bytes < batch_size; bytes += wanted[next++].length)
      reader.add(wanted[next]);
    std::vector<PieceReader::Bytes> arrived(reader.pieces.size());
    // Damage may be the network's, so there is a second try.
    for (int tries = 0; tries < 2 && std::count(arrived.begin(), arrived.end(), nullptr) > 0; ++tries) {
      reader.read(
          call_, backend_, [&](std::size_t i, PieceReader::Bytes bytes) { arrived[i] = std::move(bytes); },
          [&](std::size_t i, PieceReader::Fault fault) {
            if (fault == PieceReader::Fault::missing_pack)
              throw MissingObject(describe_fault(backend_, reader.pieces[i], fault));
          });
    }
    for (std::size_t i = 0; i < arrived.size(); ++i) {
      if (!arrived[i]) damaged_packs.insert(reader.pieces[i].pack);
    }
    for (std::size_t i = 0; i < arrived.size(); ++i) {
      const Piece& piece = reader.pieces[i];
      if (!damaged_packs.contains(piece.pack))
        added[piece.place()] = writer.add(piece, {arrived[i].get(), piece.length}, piece.length);
    }
  }
  writer.flush();
  for (const PieceTable& table : writer.take_uploaded()) new_packs[table.packs()[0].key] = table.packs()[0];
  copies.merge(added);
}

}  // namespace mstore::remote
