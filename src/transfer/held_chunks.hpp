#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "arena/plan.hpp"
#include "arena/stored_model.hpp"
#include "store/chunk_hashes.hpp"
#include "store/index.hpp"
#include "store/open_segments.hpp"

namespace mstore {

/// For chunks from another machine, where a digest can be forged.
struct Proof {
  /// Each chunk's SHA-256; none for chunks from this host.
  std::span<const Sha256> hashes;
  /// Reads even those whose SHA-256 the store remembers.
  bool reread = false;
};

/// Finds which chunks a store holds undamaged, reading each only once however many models ask for it. What it
/// knows stays true for as long as the store's lock is held. For one thread at a time.
class HeldChunks {
 public:
  explicit HeldChunks(const StoreDirectory& store)
      : context_(store.context()), index_(store), segments_(store), hashes_(store) {}

  /// Where each chunk lies, if it does. `preferred` has a place to try first for each, or a zero one.
  /// Throws `ConflictError` for a chunk that has the digest and not the SHA-256.
  std::vector<std::optional<Location>> find(const Catalog& catalog, const Placement& preferred,
                                            const Proof& proof = {});
  /// Reads these of the chunks that were found, unless it has; false if any is damaged.
  bool confirm(const Catalog& catalog, const std::vector<std::optional<Location>>& held,
               std::span<const std::size_t> numbers, const Proof& proof);
  /// Notes the chunks of a plan that has been carried out.
  void add(const Plan& plan, const Proof& proof);

  Index& index() { return index_; }
  OpenSegments& segments() { return segments_; }

 private:
  struct Candidate {
    std::size_t number;
    Location place;
  };
  struct Search {
    const Catalog& catalog;
    Proof proof;
    std::vector<ChunkShape> shapes;
    std::vector<std::optional<Location>> found;
  };

  void accept_sound(Search& search, const std::vector<Candidate>& candidates);
  void note_sound(const Digest& digest, const Location& place);

  Context context_;
  Index index_;
  OpenSegments segments_;
  ChunkHashes hashes_;
  Verdicts verdicts_;
  /// The best place of each chunk that has a sound one.
  std::unordered_map<Digest, Location> sound_;
};

}  // namespace mstore
