#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_set>
#include <vector>

#include "store/history.hpp"
#include "transfer/likeness.hpp"

namespace mstore {

/// The model that a push codes against.
struct BaseModel {
  std::string ref;
  std::shared_ptr<const StoredModel> model;
  /// Hosts that follow the name are likely to hold it.
  bool is_previous = false;
};

/// Looks for bases among the models that both a store and a remote hold. It reads only the store.
class BaseFinder {
 public:
  explicit BaseFinder(const StoreDirectory& store) : store_(store) {}

  /// Notes models that the remote holds.
  void add_held(std::span<const Digest> ids) { held_.insert(ids.begin(), ids.end()); }
  bool is_held(const Digest& id) const { return held_.contains(id); }

  /// `earlier` are the versions that the name has in the remote, oldest first. It takes the latest of those
  /// that the store has, unless that is unrelated and another model is not.
  std::optional<BaseModel> find(SampledModel& model, const std::string& name,
                                std::span<const Commit> earlier);

  /// Null unless the store has all of it.
  std::shared_ptr<const StoredModel> open(const Digest& id) const;

 private:
  struct Candidate {
    std::string ref;
    Digest id;
    std::int64_t created;
  };
  const std::vector<Candidate>& local_versions();
  std::optional<BaseModel> nearest(SampledModel& model);

  const StoreDirectory& store_;
  std::unordered_set<Digest> held_;
  /// By name, so that a long history of unrelated models is not searched for at every version.
  std::map<std::string, int> vain_searches_;
  /// Newest first.
  std::optional<std::vector<Candidate>> local_;
};

}  // namespace mstore
