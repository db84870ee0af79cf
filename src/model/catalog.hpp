#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/sha256.hpp"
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
inline constexpr Sha256 zero_hash{{0x56, 0x47, 0xf0, 0x5e, 0xc1, 0x89, 0x58, 0x94, 0x7d, 0x32, 0x87,
                                   0x4e, 0xeb, 0x78, 0x8f, 0xa3, 0x96, 0xa0, 0x5d, 0x0b, 0xab, 0x7c,
                                   0x1b, 0x71, 0xf1, 0x12, 0xce, 0xb7, 0xe9, 0xb3, 0x1e, 0xee}};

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
