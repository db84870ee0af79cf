#include "formats/zip/crc.hpp"

#include <zlib.h>

#include <algorithm>
#include <atomic>

#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"

namespace mstore::zip {
namespace {

struct CrcPiece {
  static constexpr std::uint64_t longest = 16 << 20;

  const StoredMember* member;
  Stretch bytes;
  uLong crc = 0;
  std::string failure;
};

/// Not through the mapping, where an I/O fault would be a signal.
void read_piece(CrcPiece& piece) try {
  const InputFile& input = *piece.member->file;
  const std::uint64_t start = input.offset_of(piece.bytes.begin_address());
  const std::shared_ptr<const os::File> file = input.file();
  std::vector<std::byte> block;
  for (std::uint64_t done = 0; done < piece.bytes.size(); done += block.size()) {
    block.resize(std::min<std::uint64_t>(piece.bytes.size() - done, 256 << 10));
    file->read(start + done, block);
    piece.crc = crc32_z(piece.crc, reinterpret_cast<const Bytef*>(block.data()), block.size());
  }
} catch (const Error& error) {
  piece.failure = error.what();
}

}  // namespace

std::map<const StoredMember*, std::string> find_damage(std::span<const StoredMember* const> members) {
  std::vector<CrcPiece> pieces;
  std::uint64_t total = 0;
  for (const StoredMember* member : members) {
    for (std::uint64_t offset = 0; offset < member->bytes.size(); offset += CrcPiece::longest)
      pieces.push_back({member, member->bytes.substr(offset, CrcPiece::longest)});
    total += member->bytes.size();
  }
  std::atomic<std::uint64_t> done = 0;
  parallel_for(pieces.size(), total, [&](std::size_t i) {
    read_piece(pieces[i]);
    report_progress({"verifying", done += pieces[i].bytes.size(), total});
  });

  std::map<const StoredMember*, std::string> damage;
  auto piece = pieces.begin();
  for (const StoredMember* member : members) {
    uLong crc = 0;
    for (; piece != pieces.end() && piece->member == member; ++piece) {
      crc = crc32_combine(crc, piece->crc, static_cast<z_off_t>(piece->bytes.size()));
      if (!piece->failure.empty()) damage.emplace(member, piece->failure);
    }
    if (crc == member->crc) continue;
    damage.emplace(member,
                   cat("the member ", quote(member->name), " of ", quote(member->file->path()),
                       " fails its CRC; copy or download the file again, or if it was changed in place on "
                       "purpose, load it without verify and save it"));
  }
  return damage;
}

}  // namespace mstore::zip
