#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "remote/client.hpp"
#include "remote/download.hpp"

namespace mstore::remote {

struct ChunkOrder {
  /// Numbers of chunks that differ from each other and are not all zeros, in the catalog's order.
  std::span<const std::size_t> chunks;
  /// Takes a position in `chunks` and bytes that have passed their SHA-256, on any thread. False if they fail
  /// another check.
  std::function<bool(std::size_t, std::span<const std::byte>)> take;
  LocalChunks* local = nullptr;
  /// The host holds an earlier version, to which deltas may lead that a host with nothing has no use for.
  bool follows = false;
  /// Takes a position and a cause. Without it, a chunk that cannot be had is a `CorruptError`.
  std::function<void(std::size_t, const std::string&)> on_damage;
  /// Told of each piece that went into a chunk.
  std::function<void(const Piece&)> on_piece;
};

/// One version of a remote, whose chunks can be fetched whatever gc does meanwhile. Thread-safe.
class RemoteModel {
 public:
  /// `client` must outlive it.
  RemoteModel(const Call& call, Client& client, Located located);

  const RemoteManifest& manifest() const { return *manifest_; }

  /// Takes the cheapest route to each chunk, and another where that fails. It adds the routes' bytes to the
  /// call's progress, and returns them. Throws `VersionGone` too.
  std::uint64_t fetch(const Call& call, const ChunkOrder& order) const;

 private:
  /// Where the pieces were when last seen. Immutable.
  struct Whereabouts {
    Located located;
    std::shared_ptr<const RemoteManifest> manifest;
    Holdings holdings;
    /// By position in the manifest's ancestry, the tables that have been asked for.
    std::map<std::size_t, std::optional<PieceTable>> ancestors;
    /// Why part of the ancestry is left out.
    std::string problem;
    bool lacks_a_pack = false;
  };
  class Fetch;

  std::shared_ptr<const Whereabouts> find(const Call& call, Located located) const;

  Client& client_;
  std::shared_ptr<const RemoteManifest> manifest_;
  mutable Guarded<std::shared_ptr<const Whereabouts>> whereabouts_;
};

}  // namespace mstore::remote
