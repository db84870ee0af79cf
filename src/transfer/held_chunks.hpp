#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "arena/plan.hpp"
#include "arena/stored_model.hpp"
#include "store/index.hpp"
#include "store/open_segments.hpp"

namespace mstore {

/// Finds which chunks a store holds undamaged, reading each only once however many models ask for it. What it
/// knows stays true for as long as the store's lock is held. For one thread at a time.
class HeldChunks {
 public:
  explicit HeldChunks(const StoreDirectory& store)
      : context_(store.context()), index_(store), segments_(store) {}

  /// Where each chunk lies, if it does. `preferred` has a place to try first for each, or a zero one.
  std::vector<std::optional<Location>> find(const Catalog& catalog, const Placement& preferred);
  /// Notes the chunks of a plan that has been carried out.
  void add(const Plan& plan);

  Index& index() { return index_; }
  OpenSegments& segments() { return segments_; }

 private:
  struct Candidate {
    std::size_t number;
    Location place;
  };
  struct Search {
    const Catalog& catalog;
    std::vector<ChunkShape> shapes;
    std::vector<std::optional<Location>> found;
  };

  void accept_sound(Search& search, const std::vector<Candidate>& candidates);
  void note_sound(const Digest& digest, const Location& place);

  Context context_;
  Index index_;
  OpenSegments segments_;
  Verdicts verdicts_;
  /// The best place of each chunk that has a sound one.
  std::unordered_map<Digest, Location> sound_;
};

}  // namespace mstore
