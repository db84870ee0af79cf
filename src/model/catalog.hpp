#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/description.hpp"

namespace mstore {

/// Which part of which size of storage a chunk is.
struct ChunkShape {
  std::uint64_t storage_size = 0;
  std::uint64_t index = 0;

  std::uint32_t length() const { return static_cast<std::uint32_t>(chunk_length(storage_size, index)); }
};

/// Of a full chunk of zeros, which is neither stored nor sent.
inline constexpr Digest zero_digest{0x94e26d8e04364852, 0x7b3e6abe1456fd00};

constexpr bool is_zero_chunk(const Digest& digest, std::uint64_t length) {
  return length == chunk_size && digest == zero_digest;
}

/// All of a model but its bytes and where they lie. Chunks are numbered through the storages, in order.
struct Catalog {
  Digest id;
  Description description;
  std::span<const Digest> digests;
  /// Keeps the tables alive, unless they are borrowed.
  std::shared_ptr<const void> owner;

  /// Borrows both, and works out the id.
  static Catalog of(const Description& description, std::span<const Digest> digests);
  /// Trusts nothing: throws `CorruptError`, naming `origin`, unless the bytes are a catalog, give the id that
  /// they claim, and agree with it in the tables that an id leaves out.
  static Catalog decode(std::string_view bytes, const std::string& origin);
  std::string encode() const;

  /// One for each chunk.
  std::vector<ChunkShape> shapes() const;
  /// Throws `CorruptError` unless the contents give the id.
  void check_id() const;
};

}  // namespace mstore
