#include "remote/piece_reader.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/text.hpp"

namespace mstore::remote {
namespace {

constexpr std::uint64_t longest_request = 10 << 20;
/// Reading through a gap this short is cheaper than another request.
constexpr std::uint64_t widest_gap = 32 << 10;
constexpr std::size_t spare_requests = 256;
constexpr unsigned download_connections = 16;

/// Pieces of one pack that one request fetches, in their order there.
using Stretch = std::span<const std::size_t>;

std::uint64_t end_of(const Piece& piece) {
  return std::uint64_t{piece.offset} + piece.length;
}

/// Unless `freely`, it reads through gaps only while they stay a small share of the stretch.
void cut_stretches(const std::vector<Piece>& pieces, std::span<std::size_t> group, bool freely,
                   std::vector<Stretch>& out) {
  // Packs in the order of their first use, which keeps a model's bytes arriving from its start to its end.
  std::unordered_map<Key, std::size_t> order;
  std::vector<std::pair<std::pair<std::size_t, std::uint32_t>, std::size_t>> ranked;
  for (const std::size_t i : group)
    ranked.push_back({{order.try_emplace(pieces[i].pack, i).first->second, pieces[i].offset}, i});
  std::ranges::sort(ranked);
  std::ranges::transform(ranked, group.begin(), [](const auto& item) { return item.second; });

  for (std::size_t first = 0, end = 1; first < group.size(); first = end++) {
    const Piece& start = pieces[group[first]];
    for (std::uint64_t useful = start.length; end < group.size(); ++end) {
      const Piece& last = pieces[group[end - 1]];
      const Piece& next = pieces[group[end]];
      if (next.pack != last.pack || next.offset < end_of(last) || next.offset - end_of(last) > widest_gap)
        break;
      const std::uint64_t length = end_of(next) - start.offset;
      if (length > longest_request || (!freely && length > (useful += next.length) / 16 * 17 + 256)) break;
    }
    out.emplace_back(group.subspan(first, end - first));
  }
}

}  // namespace

void PieceReader::read(const Call& call, Backend& backend,
                       const std::function<void(std::size_t, Bytes)>& take,
                       const std::function<void(std::size_t, Fault)>& fail) const {
  std::vector<std::size_t> positions(pieces.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<Stretch> stretches;
  const auto cut = [&](bool freely) {
    stretches.clear();
    std::size_t start = 0;
    for (const std::size_t end : group_ends) {
      cut_stretches(pieces, std::span(positions).subspan(start, end - start), freely, stretches);
      start = end;
    }
    cut_stretches(pieces, std::span(positions).subspan(start), freely, stretches);
    return stretches.size();
  };
  // Bytes are spent to spare requests only where there would be very many more of those.
  const std::size_t fewest = cut(true);
  if (cut(false) > 2 * fewest + spare_requests) cut(true);

  const auto read_stretch = [&](const Call& branch, std::size_t number) {
    Stretch left = stretches[number];
    const Piece& first = pieces[left.front()];
    std::uint64_t at = first.offset;
    Bytes bytes;
    const auto receive = [&](std::span<const std::byte> part) {
      while (!part.empty() && !left.empty()) {
        const Piece& piece = pieces[left.front()];
        const bool in_gap = at < piece.offset;
        const std::size_t length =
            std::min<std::uint64_t>(part.size(), (in_gap ? piece.offset : end_of(piece)) - at);
        if (at == piece.offset) bytes = std::make_unique_for_overwrite<std::byte[]>(piece.length);
        if (!in_gap) {
          std::memcpy(bytes.get() + (at - piece.offset), part.data(), length);
          branch.advance(static_cast<std::int64_t>(length));
        }
        part = part.subspan(length);
        if ((at += length) < end_of(piece)) continue;
        const bool sound = Digest::of({bytes.get(), piece.length}).low == piece.checksum;
        sound ? take(left.front(), std::exchange(bytes, nullptr)) : fail(left.front(), Fault::damaged);
        left = left.subspan(1);
        if (piece.raw_length >= 1 << 20) branch.report();
      }
    };
    const ByteRange range{first.offset, end_of(pieces[left.back()]) - first.offset};
    const Got got = backend.get(branch, {first.pack.path(Kind::pack), range, receive});
    for (const std::size_t i : left)
      fail(i, got.outcome == Got::Outcome::missing ? Fault::missing_pack : Fault::damaged);
  };
  call.together(stretches.size(), net::connection_count(download_connections), read_stretch);
}

std::string describe_fault(const Backend& backend, const Piece& piece, PieceReader::Fault fault) {
  const std::string pack = printable(origin_of(backend, piece.pack.path(Kind::pack)));
  return cat(
      "'", pack, fault == PieceReader::Fault::damaged ? "' is damaged" : "' is missing",
      "; restore it from a copy, or remove the versions that verify names, run gc and push them again");
}

}  // namespace mstore::remote
