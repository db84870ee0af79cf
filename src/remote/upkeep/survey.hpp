#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "remote/client.hpp"

namespace mstore::remote {

/// What one root needs, for gc and usage. Taken again under a later root, it fetches only what is new.
class Survey {
 public:
  Survey(const Call& call, Client& client) : call_(call), client_(client) {}

  /// Throws unless every history and manifest can be read, and every chunk has a route. Pieces in packs that
  /// `is_lost` count as absent.
  void take(const Root& root, const std::function<bool(const Pack&)>& is_lost = nullptr);
  /// For a later root with the same `collections`. It leaves `live` as it is, and returns the pieces that the
  /// manifests that are not known need.
  std::vector<Piece> catch_up(const Root& root, const std::function<bool(const Key& manifest)>& is_known);

  struct Model {
    std::uint64_t logical_bytes = 0;
    std::vector<Key> packs;
    /// Positions in `chunks_`.
    std::vector<std::uint32_t> chunks;
  };
  struct LivePiece {
    Piece piece;
    /// The only name that needs it, if there is just one.
    const std::string* owner = nullptr;
  };

  std::map<std::string, RemoteHistory> histories;
  /// By the keys of their manifests. Those of earlier roots stay.
  std::unordered_map<Key, Model> models;
  /// All that the indexes list, and the packs that they should.
  Holdings holdings;
  /// The indexes could not all be read, or list more or less than is live.
  bool needs_new_index = false;
  std::map<Piece::Place, LivePiece> live;
  /// Of the distinct chunks that versions have.
  std::uint64_t raw_bytes = 0;

 private:
  void read_histories(const Root& root);
  void read_manifests();
  void read_indexes(const Root& root);
  void read_unlisted_packs(const std::function<bool(const Pack&)>& is_lost);
  void mark();
  std::vector<Piece> needs_of(std::uint32_t chunk, const std::string& name) const;

  const Call& call_;
  Client& client_;
  std::map<std::string, Key> history_keys_;
  /// Those that are among the holdings.
  std::unordered_set<Key> indexes_;
  std::vector<std::pair<Sha256, std::uint32_t>> chunks_;
  std::map<std::pair<Sha256, std::uint32_t>, std::uint32_t> chunk_positions_;
  std::unordered_map<Key, Pack> named_packs_;
};

}  // namespace mstore::remote
