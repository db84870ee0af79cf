#include "remote/pieces.hpp"

#include <algorithm>
#include <cstring>

#include "remote/tables.hpp"

namespace mstore::remote {
namespace {

/// No writer comes near it. It bounds the work that a table can ask for.
constexpr std::size_t most_pieces_of_a_chunk = 64;

bool hash_precedes(const Sha256& a, const Sha256& b) {
  return std::memcmp(a.bytes.data(), b.bytes.data(), a.bytes.size()) < 0;
}

/// It sorts as the hash does.
std::uint64_t start_of(const Sha256& hash) {
  return __builtin_bswap64(load_unaligned<std::uint64_t>(hash.bytes.data()));
}

}  // namespace

PieceTable::PieceTable(Object object, const fb::Pieces& table)
    : object_(std::move(object)),
      packs_(copy_of<Pack>(table.packs(), object_)),
      records_(span_of<Record>(table.pieces(), object_.origin())),
      bases_(span_of<ChunkName>(table.bases(), object_.origin())),
      models_(span_of<Digest>(table.models(), object_.origin())) {
  const auto is_sound = [&](const Record& record) {
    const auto form = static_cast<fb::Form>(record.form);
    return record.pack < packs_.size() &&
           fits(record.offset, record.length, packs_[record.pack].table_offset) && record.length > 0 &&
           record.length <= record.raw_length && record.raw_length <= chunk_size && form <= fb::Form::Delta &&
           (form != fb::Form::Raw || record.length == record.raw_length) &&
           (form != fb::Form::Delta || record.base < bases_.size());
  };
  const auto is_huge = [](const Pack& pack) { return pack.size > Pack::most_bytes; };
  if (std::ranges::any_of(packs_, is_huge) || !std::ranges::all_of(records_, is_sound) ||
      !std::ranges::is_sorted(records_, hash_precedes, &Record::hash))
    throw_damaged_object(object_.origin(), "its table of chunks is malformed");
}

PieceTable PieceTable::of_index(const Object& index) {
  return {index, table_of<fb::Pieces>(index)};
}

PieceTable PieceTable::fetch(const Call& call, Backend& backend, const Pack& pack) {
  const ByteRange range{pack.table_offset, pack.table_size()};
  return of_pack(Object::fetch(call, backend, Kind::pack, pack.key, range), pack);
}

PieceTable PieceTable::of_pack(const Object& object, const Pack& pack) {
  PieceTable table = of_index(object);
  if (table.packs_.size() != 1 || table.packs_[0].key != pack.key ||
      table.packs_[0].table_offset != pack.table_offset)
    throw_damaged_object(object.origin(), "it ends in another pack's table");
  // A table cannot hold its own size.
  table.packs_[0] = pack;
  return table;
}

Piece PieceTable::at(std::size_t position) const {
  const Record& record = records_[position];
  const auto form = static_cast<coding::Form>(record.form);
  return {.hash = record.hash,
          .raw_length = record.raw_length,
          .form = form,
          .base = form == coding::Form::delta ? bases_[record.base] : ChunkName(),
          .pack = packs_[record.pack].key,
          .offset = record.offset,
          .length = record.length,
          .checksum = record.checksum};
}

void PieceTable::find(const Sha256& hash, std::vector<Piece>& out) const {
  auto at_hash = std::ranges::lower_bound(records_, hash, hash_precedes, &Record::hash);
  for (std::size_t taken = 0;
       at_hash != records_.end() && at_hash->hash == hash && taken < most_pieces_of_a_chunk; ++taken)
    out.push_back(at(static_cast<std::size_t>(at_hash++ - records_.begin())));
}

std::uint32_t PieceTableBuilder::add(const Pack& pack) {
  const auto [known, fresh] = pack_positions_.try_emplace(pack.key, packs_.size());
  if (fresh) packs_.push_back(pack);
  return known->second;
}

void PieceTableBuilder::add(const Piece& piece) {
  const auto base = static_cast<std::uint32_t>(piece.is_delta() ? bases_.size() : 0);
  if (piece.is_delta()) bases_.push_back(piece.base);
  records_.push_back({piece.hash, piece.checksum, pack_positions_.at(piece.pack), piece.offset, piece.length,
                      piece.raw_length, base, static_cast<std::uint32_t>(piece.form)});
}

void PieceTableBuilder::add(const PieceTable& table) {
  for (const Pack& pack : table.packs()) add(pack);
  for (std::size_t i = 0; i < table.size(); ++i) add(table.at(i));
  models_.insert(models_.end(), table.models().begin(), table.models().end());
}

flatbuffers::Offset<fb::Pieces> PieceTableBuilder::write(flatbuffers::FlatBufferBuilder& out) {
  using Record = PieceTable::Record;
  std::ranges::sort(records_, [](const Record& a, const Record& b) {
    const int order = std::memcmp(a.hash.bytes.data(), b.hash.bytes.data(), sizeof a.hash);
    return order != 0 ? order < 0 : std::pair(a.pack, a.offset) < std::pair(b.pack, b.offset);
  });
  const auto repeats = std::ranges::unique(records_, [](const Record& a, const Record& b) {
    return a.pack == b.pack && a.offset == b.offset && a.hash == b.hash;
  });
  records_.erase(repeats.begin(), repeats.end());
  std::ranges::sort(models_);
  models_.erase(std::unique(models_.begin(), models_.end()), models_.end());

  const auto packs = write_structs<fb::Pack>(out, packs_);
  const auto pieces = write_structs<fb::Piece>(out, records_);
  const auto bases = write_structs<fb::Base>(out, bases_);
  return fb::CreatePieces(out, packs, pieces, bases, write_vector<Digest>(out, models_));
}

Object PieceTableBuilder::finish(Kind kind) {
  flatbuffers::FlatBufferBuilder out;
  out.Finish(write(out));
  return Object::wrap(kind, out);
}

std::uint32_t PieceTableBuilder::position_of(const Sha256& hash) const {
  return static_cast<std::uint32_t>(
      std::ranges::lower_bound(records_, hash, hash_precedes, &PieceTable::Record::hash) - records_.begin());
}

void Holdings::add(PieceTable table) {
  for (const Pack& pack : table.packs()) add(pack);
  if (searched_.size() < most_searched || table.size() > 100'000) {
    searched_.push_back(tables_.size());
  } else {
    const auto before = std::ssize(joined_);
    for (std::uint32_t i = 0; i < table.size(); ++i)
      joined_.push_back({start_of(table.hash_at(i)), static_cast<std::uint32_t>(tables_.size()), i});
    std::ranges::inplace_merge(joined_, joined_.begin() + before, {}, &Joined::start);
  }
  tables_.push_back(std::move(table));
}

std::vector<Piece> Holdings::find(const Sha256& hash, std::uint32_t length) const {
  std::vector<Piece> found;
  for (const std::size_t table : searched_) tables_[table].find(hash, found);
  const auto alike = std::ranges::equal_range(joined_, start_of(hash), {}, &Joined::start);
  for (const Joined& entry : std::span(alike.begin(), std::min(alike.size(), most_pieces_of_a_chunk))) {
    if (tables_[entry.table].hash_at(entry.position) == hash)
      found.push_back(tables_[entry.table].at(entry.position));
  }
  for (auto at = loose_.find(hash);
       at != loose_.end() && at->first == hash && found.size() < most_pieces_of_a_chunk; ++at)
    found.push_back(at->second);
  std::erase_if(found, [&](const Piece& piece) {
    return piece.raw_length != length || excluded_.contains(piece.pack);
  });
  if (found.size() < 2) return found;
  // The smallest first, and of equal ones always the same, so that copies fall out of use.
  const auto rank = [](const Piece& piece) {
    return std::tuple(piece.length, ~piece.pack.stamp, piece.pack.random, piece.offset);
  };
  std::ranges::sort(found, {}, rank);
  const auto repeats = std::ranges::unique(found, {}, rank);
  found.erase(repeats.begin(), repeats.end());
  if (found.size() > most_pieces_of_a_chunk) {
    std::ranges::stable_partition(found, [](const Piece& piece) { return !piece.is_delta(); });
    found.resize(most_pieces_of_a_chunk);
  }
  return found;
}

}  // namespace mstore::remote
