#pragma once

#include <functional>
#include <optional>

#include "remote/pack_writer.hpp"
#include "store/chunk_hashes.hpp"
#include "transfer/base_finder.hpp"
#include "transfer/requests.hpp"

namespace mstore {

/// A piece's records outweigh what coding could save of a shorter chunk.
inline constexpr std::uint32_t shortest_coded = 256;

/// What a host that holds nothing may have to fetch for a chunk, on average. The rest of one and a half times
/// is for the manifest.
constexpr std::int64_t cold_allowance(std::uint32_t length) {
  return std::int64_t{length} * 148 / 100;
}

/// Where a push sends chunks, and what it knows to be there.
struct Outlet {
  const net::Call& call;
  ChunkHashes& hashes;
  remote::Holdings& holdings;
  remote::PackWriter& packs;
  bool compress = true;
  /// Called between batches.
  std::function<void()> on_pause;
};

struct SentModel {
  /// One for each chunk.
  std::vector<Sha256> hashes;
  VersionTally tally;
};

/// Hashes a model, and gives the outlet a piece for each chunk that has no route there. It reads and codes on
/// all cores while earlier packs go out. `choose_base` is called once, if the outlet compresses.
SentModel send_chunks(Outlet& outlet, SampledModel& model,
                      const std::function<std::optional<BaseModel>(bool has_new_chunks)>& choose_base);

/// Hashes the chunks that `send_chunks` will need first.
void hash_ahead(const StoredModel& model, ChunkHashes& hashes);

}  // namespace mstore
