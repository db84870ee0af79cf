#pragma once

#include <vector>

#include "model/catalog.hpp"
#include "remote/pieces.hpp"

namespace mstore::remote {

/// The `Ancestor` of schema/remote.fbs.
struct Ancestor {
  std::uint32_t pack = 0;
  std::uint32_t first = 0;
  std::uint32_t last = 0;
  std::uint32_t needed = 0;
};

/// A catalog, each chunk's SHA-256, and where the pieces that make the chunks lie. Immutable.
struct RemoteManifest {
  /// Trusts nothing.
  static RemoteManifest decode(const Object& object);
  /// Lists what `holdings` has for each chunk. Throws `MissingObject` if one has no route there.
  static Object encode(const Call& call, const Catalog& catalog, std::span<const Sha256> hashes,
                       const Holdings& holdings);

  Sha256 seal() const;
  bool is_zero(std::size_t chunk) const { return is_zero_chunk(catalog.digests[chunk], lengths[chunk]); }

  Catalog catalog;
  /// One for each chunk.
  std::vector<Sha256> hashes;
  std::vector<std::uint32_t> lengths;
  /// Its packs are all that the model needs, those of `ancestry` too.
  PieceTable pieces;
  std::vector<Ancestor> ancestry;
};

}  // namespace mstore::remote
