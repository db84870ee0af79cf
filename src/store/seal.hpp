#pragma once

#include <optional>
#include <span>

#include "arena/stored_model.hpp"
#include "store/chunk_hashes.hpp"
#include "store/history.hpp"

namespace mstore {

/// Reads one chunk of a model that is not all zeros. Throws `CorruptError` if it is damaged.
void read_chunk(const StoredModel& model, const ChunkRecord& chunk, std::span<std::byte> out);

/// Reads only the chunks that `hashes` does not know.
Sha256 seal_of(const StoreDirectory& store, const StoredModel& model, ChunkHashes& hashes);
/// So that `find_sealed` tries this model first.
void note_seal(const StoreDirectory& store, const Sha256& seal, const Digest& id);
/// The newest of `commits` whose model has this seal.
std::optional<Commit> find_sealed(const StoreDirectory& store, std::span<const Commit> commits,
                                  const Sha256& seal);
/// Forgets the seals of models that have gone.
void sweep_seals(const StoreDirectory& store);

}  // namespace mstore
