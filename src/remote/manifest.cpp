#include "remote/manifest.hpp"

#include <zstd.h>

#include <map>

#include "base/text.hpp"
#include "model/model_id.hpp"
#include "remote/routes.hpp"
#include "remote/tables.hpp"

namespace mstore::remote {
namespace {

constexpr std::uint32_t no_piece = UINT32_MAX;

/// So that a small object cannot ask for much memory.
bool may_expand(std::uint64_t coded, std::uint64_t size) {
  return size <= std::min(Object::most_bytes, 64 * coded);
}

/// Empty if it is better left as it is.
std::string compress_catalog(const std::string& catalog) {
  std::string coded(ZSTD_compressBound(catalog.size()), '\0');
  const std::size_t size = ZSTD_compress(coded.data(), coded.size(), catalog.data(), catalog.size(), 1);
  coded.resize(ZSTD_isError(size) == 0 && size < catalog.size() && may_expand(size, catalog.size()) ? size
                                                                                                    : 0);
  return coded;
}

Catalog catalog_of(const fb::RemoteManifest& table, const std::string& origin) {
  const std::string_view stored = text_of(span_of<std::byte>(table.catalog(), origin));
  if (table.catalog_size() == 0) return Catalog::decode(stored, origin);
  if (!may_expand(stored.size(), table.catalog_size()))
    throw_damaged_object(origin, cat("its catalog claims ", table.catalog_size(), " bytes"));
  std::string bytes(table.catalog_size(), '\0');
  if (ZSTD_decompress(bytes.data(), bytes.size(), stored.data(), stored.size()) != bytes.size())
    throw_damaged_object(origin, "its catalog cannot be decompressed");
  return Catalog::decode(bytes, origin);
}

}  // namespace

RemoteManifest RemoteManifest::decode(const Object& object) {
  const auto& table = table_of<fb::RemoteManifest>(object);
  const auto require = [&](bool sound, const char* cause) {
    if (!sound) throw_damaged_object(object.origin(), cause);
  };
  RemoteManifest manifest{.catalog = catalog_of(table, object.origin()), .pieces = {object, *table.pieces()}};
  const auto firsts = span_of<std::uint32_t>(table.chunks(), object.origin());
  require(firsts.size() == manifest.catalog.digests.size(), "its tables disagree");

  // A store would take two chunks with one digest for the same, and a reader two with one hash.
  std::unordered_map<Digest, Sha256> hash_by_digest;
  std::unordered_map<Sha256, Digest> digest_by_hash;
  for (const ChunkShape& shape : manifest.catalog.shapes()) {
    const std::size_t number = manifest.hashes.size();
    manifest.lengths.push_back(shape.length());
    if (manifest.is_zero(number)) {
      require(firsts[number] == no_piece, "one of its chunks is made to look like zeros");
      manifest.hashes.push_back(zero_hash);
      continue;
    }
    require(firsts[number] < manifest.pieces.size(), "its tables disagree");
    const Piece piece = manifest.pieces.at(firsts[number]);
    const Digest& digest = manifest.catalog.digests[number];
    require(piece.raw_length == shape.length(), "its tables disagree");
    require(hash_by_digest.try_emplace(digest, piece.hash).first->second == piece.hash &&
                digest_by_hash.try_emplace(piece.hash, digest).first->second == digest,
            "two of its chunks are made to look alike");
    manifest.hashes.push_back(piece.hash);
  }
  manifest.ancestry = copy_of<Ancestor>(table.ancestry(), object);
  std::uint64_t table_bytes = 0;
  for (const Ancestor& ancestor : manifest.ancestry) {
    require(ancestor.pack < manifest.pieces.packs().size(), "its tables disagree");
    table_bytes += manifest.pieces.packs()[ancestor.pack].table_size();
  }
  require(table_bytes <= Object::most_bytes + firsts.size() * deepest_route * piece_overhead,
          "its ancestry is out of all proportion");
  return manifest;
}

Object RemoteManifest::encode(const Call& call, const Catalog& catalog, std::span<const Sha256> hashes,
                              const Holdings& holdings) {
  const std::vector<ChunkShape> shapes = catalog.shapes();
  const auto is_zero = [&](std::size_t i) { return is_zero_chunk(catalog.digests[i], shapes[i].length()); };
  PieceTableBuilder pieces;
  std::map<std::uint32_t, Ancestor> ancestors;
  std::uint32_t number = 0;
  const auto note_ancestor = [&](const Piece& piece) -> Ancestor& {
    const std::uint32_t pack = pieces.add(holdings.packs().at(piece.pack));
    Ancestor& ancestor = ancestors.try_emplace(pack, Ancestor{pack, number}).first->second;
    ancestor.last = number;
    return ancestor;
  };
  std::unordered_set<Sha256> listed;
  for (; number < shapes.size(); ++number) {
    if (number % 256 == 0) call.report();
    if (is_zero(number)) continue;
    const std::optional<Route> route =
        cheapest_route(holdings, hashes[number], shapes[number].length(), {.on_ancestor = note_ancestor});
    if (!route) throw MissingObject(cat("the remote has lost a chunk of the model ", catalog.id.hex()));
    for (const Piece& piece : std::span(route->pieces).subspan(1)) note_ancestor(piece).needed = 1;
    if (!listed.insert(hashes[number]).second) continue;
    for (const Piece& piece : useful_pieces(holdings, *route)) {
      pieces.add(holdings.packs().at(piece.pack));
      pieces.add(piece);
    }
  }
  std::vector<Ancestor> ancestry;
  for (const auto& ancestor : ancestors) ancestry.push_back(ancestor.second);

  const std::string plain = catalog.encode();
  const std::string coded = compress_catalog(plain);
  flatbuffers::FlatBufferBuilder out;
  const auto catalog_vector = write_vector(out, std::string_view(coded.empty() ? plain : coded));
  const auto piece_table = pieces.write(out);
  std::vector<std::uint32_t> firsts;
  for (std::size_t i = 0; i < shapes.size(); ++i)
    firsts.push_back(is_zero(i) ? no_piece : pieces.position_of(hashes[i]));
  const auto chunk_vector = write_vector<std::uint32_t>(out, firsts);
  const auto ancestry_vector = write_structs<fb::Ancestor>(out, ancestry);
  const auto catalog_size = static_cast<std::uint32_t>(coded.empty() ? 0 : plain.size());
  out.Finish(fb::CreateRemoteManifest(out, catalog_vector, catalog_size, chunk_vector, piece_table,
                                      ancestry_vector));
  return Object::wrap(Kind::manifest, out);
}

Sha256 RemoteManifest::seal() const {
  return model_seal(catalog.description, catalog.digests, hashes);
}

}  // namespace mstore::remote
