#pragma once

#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "remote/upkeep/listing.hpp"
#include "remote/upkeep/repack.hpp"
#include "remote/upkeep/survey.hpp"

namespace mstore::remote {

struct GcTerms {
  bool dry_run = false;
  Stamp now = 0;
  /// What was uploaded or retired before this has had its grace.
  Stamp expiry = 0;
  bool has_grace = true;
  bool repack = true;
};

/// What gc is to keep, move and retire. It is worked out once from the whole remote, and then serves every
/// root until another gc commits, at a cost in proportion to what was pushed in between.
class GcPlan {
 public:
  /// `survey` has been taken under `root`. Uploads the repacked packs and the manifests that name them.
  GcPlan(const Call& call, Client& client, const GcTerms& terms, const Root& root, Survey& survey,
         Repacker& repacker);

  bool serves(const Root& root) const {
    return root.identity == identity_ && root.collections == collections_;
  }
  /// Whether the root needs changing, even if there is nothing to delete.
  bool changes_anything() const { return changes_anything_; }
  /// What the plan's own root leads to, apart from its indexes and histories.
  const std::set<ObjectName>& needed() const { return needed_; }

  /// Returns what is to replace a root that it serves, and sets `needed` to all that that leads to.
  Root apply(const Root& root, std::set<ObjectName>& needed);

  std::uint64_t written_bytes() const { return written_; }
  std::uint64_t dead_bytes() const { return dead_bytes_; }
  const std::unordered_set<Key>& repacked() const { return repacked_; }

 private:
  void choose_packs(Repacker& repacker);
  void rewrite_manifests();
  void retire(const Root& root);
  void write_indexes();
  void keep_what_was_pushed(const Root& root);
  Reference history_for(const Root& root, const std::string& name);
  Reference upload(const Call& call, Kind kind, const Object& object);

  const Call& call_;
  Client& client_;
  const GcTerms terms_;
  Survey& survey_;
  const Digest identity_;
  const std::uint64_t collections_;
  const Stamp floor_;

  std::map<Key, Pack> leaving_;
  std::unordered_set<Key> repacked_;
  Holdings kept_;
  std::vector<Piece> kept_pieces_;
  /// By the key of each manifest that has been considered, the one that is to stand for it.
  std::unordered_map<Key, Reference> manifests_;
  /// The same for histories.
  std::unordered_map<Key, Reference> histories_;
  std::vector<Root::Retired> retired_;
  std::optional<std::vector<Reference>> indexes_;
  /// What later pushes need beyond that.
  PieceTableBuilder pushed_;
  std::optional<Reference> pushed_index_;

  bool changes_anything_ = false;
  std::uint64_t dead_bytes_ = 0;
  /// Guards the two below while manifests are rewritten.
  std::mutex mutex_;
  std::set<ObjectName> needed_;
  std::uint64_t written_ = 0;
};

}  // namespace mstore::remote
