#include <algorithm>

#include "base/report.hpp"
#include "remote/commit.hpp"
#include "remote/upkeep/gc_plan.hpp"
#include "remote/upkeep/upkeep.hpp"

namespace mstore::remote {
namespace {

/// How far ahead of gc's clock another writer's may plausibly be.
constexpr Stamp clock_slack = 300'000'000;

/// Works out each attempt's root from the one that it replaces, so that no rival can be overlooked; and
/// deletes only once one has landed, and only below its floor.
class RemoteCollector {
 public:
  RemoteCollector(const Call& call, Client& client, RootPtr root, const RemoteGcOptions& options)
      : call_(call),
        client_(client),
        first_root_(std::move(root)),
        listed_(list_objects(call, client.backend())),
        terms_(terms_for(options)),
        survey_(call, client),
        repacker_(call, client.backend()) {}

  GcReport run() {
    if (terms_.dry_run) {
      client_.reading(call_, [&](const RootPtr& current) { attempt(*current); });
      return report_;
    }
    commit(call_, client_, first_root_, [&](const Root& current) { return attempt(current); });
    if (!repacker_.damaged_packs.empty())
      report_warning("gc found damaged packs and left them in place; verify names the tensors");
    sweep();
    return report_;
  }

 private:
  GcTerms terms_for(const RemoteGcOptions& options) const {
    const Stamp now = stamp_now(client_.backend());
    const Stamp grace = std::min(static_cast<Stamp>(options.grace.count()), now / 1'000'000) * 1'000'000;
    GcTerms terms{options.dry_run, now, now - grace, options.grace.count() > 0, options.repack};
    // With no grace, nothing that is there is too young, though clocks differ a little.
    for (const auto& object : listed_) {
      const Stamp stamp = object.first.second.stamp;
      if (!terms.has_grace && stamp <= std::max(now, first_root_->floor) + clock_slack)
        terms.expiry = std::max(terms.expiry, stamp + 1);
    }
    return terms;
  }

  /// Only the root that was read before the listing can tell that a pack should have been in it.
  bool is_lost(const Root& root, const Pack& pack) const {
    const auto found = listed_.find({Kind::pack, pack.key});
    return (found == listed_.end() || found->second < pack.size) && root.counter == first_root_->counter &&
           root.identity == first_root_->identity;
  }

  std::optional<Root> attempt(const Root& root) {
    std::set<ObjectName> needed;
    if (!plan_ || !plan_->serves(root)) {
      plan_.reset();
      survey_.take(root, [&](const Pack& pack) { return is_lost(root, pack); });
      needed = plan_.emplace(call_, client_, terms_, root, survey_, repacker_).needed();
      for (const auto& name : root.names) needed.emplace(Kind::history, name.second.history.key);
      for (const Reference& index : root.indexes) needed.emplace(Kind::index, index.key);
      choose_doomed(*plan_, needed, std::max(root.floor, terms_.expiry));
      // A commit has every pusher look at its chunks again.
      if (doomed_.empty() && !plan_->changes_anything()) return {};
    }
    Root next = plan_->apply(root, needed);
    choose_doomed(*plan_, needed, next.floor);
    return next;
  }

  void choose_doomed(const GcPlan& plan, const std::set<ObjectName>& needed, Stamp floor) {
    doomed_.clear();
    report_ = {.dead_bytes = plan.dead_bytes(), .repacked_segments = plan.repacked().size()};
    for (const auto& [object, size] : listed_) {
      if (needed.contains(object) || object.second.stamp >= floor) continue;
      doomed_.push_back(object.second.path(object.first));
      report_.freed_bytes += size;
      if (object.first == Kind::pack && !plan.repacked().contains(object.second)) ++report_.removed_segments;
    }
    report_.freed_bytes -= std::min(report_.freed_bytes, plan.written_bytes());
  }

  void sweep() {
    call_.begin("deleting");
    if (!doomed_.empty()) client_.backend().remove(call_, doomed_);
  }

  const Call& call_;
  Client& client_;
  const RootPtr first_root_;
  const std::map<ObjectName, std::uint64_t> listed_;
  const GcTerms terms_;
  Survey survey_;
  Repacker repacker_;
  std::optional<GcPlan> plan_;

  // Of the latest attempt.
  std::vector<std::string> doomed_;
  GcReport report_;
};

}  // namespace

GcReport collect_garbage(const Call& call, Client& client, const RemoteGcOptions& options) {
  if (options.grace.count() < 0) throw ArgumentError("the grace of gc is negative; give 0 for none");
  client.backend().require_writable();
  call.begin("surveying");
  RootPtr root = require_root_for_upkeep(call, client);
  // A dry run too, which would count what it does not know as garbage.
  require_known_format(client, *root);
  return RemoteCollector(call, client, std::move(root), options).run();
}

}  // namespace mstore::remote
