#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "mstore/model.hpp"
#include "store/history.hpp"
#include "transfer/inventory.hpp"

// What every cache has: one filler at a time, a stamp for each model's last use, and eviction. Its files are
// beside the store's, and their dots keep them from marking the folder as no store.
//
// - `.filling` is locked by whoever changes the store, before any of the store's locks. That process opens
//   its model before it lets go, and mappings outlive gc, so eviction harms nobody.
// - `.used/ID` has the time of a model's last use.
// - `.fetching` names the model that room was last made for, until it has come.
namespace mstore {

struct Cap {
  /// Of chunks, dead ones too, and checkouts.
  std::uint64_t bytes = UINT64_MAX;
  std::size_t models = SIZE_MAX;
  /// Only names that start with this are evicted.
  std::string prefix;
  /// How long the leavings of a fill that failed are kept for a retry, if there is room.
  std::chrono::seconds patience{0};
};

/// Whether another attempt may succeed, if the cache's files were being deleted during this one.
bool may_be_a_wipe(const Error& error);

void pause_or_rethrow(int attempt, bool is_passing);

/// Calls `work` again, a few times, while `is_passing` holds for what it throws.
template <typename Work, typename IsPassing>
auto persisting(const Work& work, const IsPassing& is_passing) {
  for (int attempt = 1;; ++attempt) {
    try {
      return work();
    } catch (const Error& error) {
      pause_or_rethrow(attempt, is_passing(error));
    }
  }
}

class CappedStore {
 public:
  CappedStore(StoreDirectory store, Cap cap) : store_(std::move(store)), cap_(std::move(cap)) {}

  /// Takes no lock, and does nothing in a cache that may only be read.
  void mark_used(const std::string& id) const;
  /// Runs `work` under the lock, unless `is_needless` comes true while it waits. The folder must exist.
  void alone(const std::function<void()>& work, const std::function<bool()>& is_needless = nullptr) const;
  /// What `find` gives, with no lock; or else what `fill` gives, under the lock, if `find` fails there too.
  /// `has_come` is a cheap sign that another process has filled it.
  Model find_or_fill(const std::function<std::optional<Model>()>& find, const std::function<Model()>& fill,
                     const std::function<bool()>& has_come = nullptr) const;

  /// The rest need the lock. `base` is evicted last. It refuses a model that cannot fit before it evicts any.
  void make_room_for(const Catalog& catalog, const std::string& title,
                     const std::optional<Digest>& base) const;
  /// For a checkout of `kept`. The two stay even if they alone pass the cap.
  void make_room_beside(const Digest& kept, std::uint64_t bytes) const;
  /// After a fill. `kept` stays even if it alone passes the cap, and a failure is only a warning.
  void trim_around(const Digest& kept, const std::optional<Digest>& base = {}) const;
  void erase(const std::string& name, const std::function<bool(const Commit&)>& is_doomed) const;

 private:
  struct Goal {
    std::uint64_t bytes = 0;
    Digest kept;
    std::optional<Digest> base;
    ChunkLengths incoming;
    /// Temporary files that will be of no use.
    std::uint64_t litter = 0;
  };

  std::string fetching_note() const { return store_.root() + "/.fetching"; }
  std::string stamp(const std::string& id) const;
  std::uint64_t held_bytes() const;
  std::uint64_t limit_for(std::uint64_t needed, const std::string& what) const;
  void reach(const Goal& goal, bool must_sweep) const;
  std::vector<Digest> victims(const Inventory& inventory, const Goal& goal) const;
  void evict(const std::map<Digest, Inventory::Entry>& doomed, const Inventory& inventory) const;

  StoreDirectory store_;
  Cap cap_;
};

}  // namespace mstore
