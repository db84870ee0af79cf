#pragma once

#include <functional>
#include <optional>

#include "remote/pack_writer.hpp"
#include "store/chunk_hashes.hpp"
#include "transfer/base_finder.hpp"
#include "transfer/requests.hpp"

namespace mstore {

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
