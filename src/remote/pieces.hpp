#pragma once

#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "coding/coding.hpp"
#include "remote/object.hpp"

namespace mstore::fb {
struct Pieces;
}

namespace mstore::remote {

struct Pack {
  Key key;
  std::uint32_t table_offset = 0;
  std::uint32_t size = 0;

  /// Twice what a writer puts in one.
  static constexpr std::uint32_t most_bytes = 64 << 20;
  std::uint32_t table_size() const { return size > table_offset ? size - table_offset : 0; }
};

/// A chunk, as a remote and as a store know it.
struct ChunkName {
  Sha256 hash;
  Digest digest;
};

/// One coding of one chunk, in a pack.
struct Piece {
  Sha256 hash;
  std::uint32_t raw_length = 0;
  coding::Form form = coding::Form::raw;
  /// Only for a delta.
  ChunkName base;
  Key pack;
  std::uint32_t offset = 0;
  std::uint32_t length = 0;
  std::uint64_t checksum = 0;

  bool is_delta() const { return form == coding::Form::delta; }
  using Place = std::pair<Key, std::uint32_t>;
  Place place() const { return {pack, offset}; }
};

/// The `Pieces` of schema/remote.fbs, in an object that it keeps alive. All of it has been checked.
class PieceTable {
 public:
  PieceTable(Object object, const fb::Pieces& table);
  static PieceTable of_index(const Object& index);
  static PieceTable of_pack(const Object& object, const Pack& pack);
  /// Throws as `Object::fetch` does.
  static PieceTable fetch(const Call& call, Backend& backend, const Pack& pack);

  std::size_t size() const { return records_.size(); }
  Piece at(std::size_t position) const;
  const Sha256& hash_at(std::size_t position) const { return records_[position].hash; }
  /// Adds this chunk's pieces to `out`.
  void find(const Sha256& hash, std::vector<Piece>& out) const;
  const std::vector<Pack>& packs() const { return packs_; }
  std::span<const ChunkName> bases() const { return bases_; }
  std::span<const Digest> models() const { return models_; }

 private:
  friend class PieceTableBuilder;
  struct Record {
    Sha256 hash;
    std::uint64_t checksum;
    std::uint32_t pack, offset, length, raw_length, base, form;
  };

  Object object_;
  std::vector<Pack> packs_;
  std::span<const Record> records_;
  std::span<const ChunkName> bases_;
  std::span<const Digest> models_;
};

/// What is added twice counts once.
class PieceTableBuilder {
 public:
  /// Returns its position.
  std::uint32_t add(const Pack& pack);
  /// After its pack.
  void add(const Piece& piece);
  void add(const PieceTable& table);
  void add_model(const Digest& id) { models_.push_back(id); }

  std::size_t size() const { return records_.size(); }
  bool empty() const { return packs_.empty() && models_.empty(); }

  flatbuffers::Offset<fb::Pieces> write(flatbuffers::FlatBufferBuilder& out);
  /// As an index, or as a pack's table.
  Object finish(Kind kind);
  /// After `write`: where the first piece of a chunk stands.
  std::uint32_t position_of(const Sha256& hash) const;

 private:
  std::vector<Pack> packs_;
  std::unordered_map<Key, std::uint32_t> pack_positions_;
  std::vector<PieceTable::Record> records_;
  std::vector<ChunkName> bases_;
  std::vector<Digest> models_;
};

/// The pieces that some tables list, and others that are being uploaded. Const calls are thread-safe.
class Holdings {
 public:
  void add(PieceTable table);
  void add(const Pack& pack) { packs_[pack.key] = pack; }
  void add(const Piece& piece) { loose_.emplace(piece.hash, piece); }
  /// Has `find` leave out this pack's pieces.
  void exclude(const Key& pack) { excluded_.insert(pack); }

  /// Each of a chunk's pieces, once.
  std::vector<Piece> find(const Sha256& hash, std::uint32_t length) const;
  const std::unordered_map<Key, Pack>& packs() const { return packs_; }
  const std::vector<PieceTable>& tables() const { return tables_; }

 private:
  /// Past this many, small tables are searched as one.
  static constexpr std::size_t most_searched = 16;

  std::vector<PieceTable> tables_;
  std::vector<std::size_t> searched_;
  /// The pieces of the other tables, sorted by the start of their hashes.
  struct Joined {
    std::uint64_t start;
    std::uint32_t table;
    std::uint32_t position;
  };
  std::vector<Joined> joined_;
  std::unordered_multimap<Sha256, Piece> loose_;
  std::unordered_map<Key, Pack> packs_;
  std::unordered_set<Key> excluded_;
};

}  // namespace mstore::remote
