#include <algorithm>
#include <mutex>
#include <set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "remote/commit.hpp"
#include "remote/upkeep/listing.hpp"
#include "remote/upkeep/repack.hpp"
#include "remote/upkeep/survey.hpp"
#include "remote/upkeep/upkeep.hpp"

namespace mstore::remote {
namespace {

constexpr std::size_t most_pieces_in_an_index = 2'000'000;
/// How far ahead of gc's clock another writer's may plausibly be.
constexpr Stamp clock_slack = 300'000'000;

/// Works out each attempt's root from the one that it replaces, so that no rival can be overlooked; and
/// deletes only once one has landed, and only below its floor.
class RemoteCollector {
 public:
  RemoteCollector(const Call& call, Client& client, const RemoteGcOptions& options)
      : call_(call),
        client_(client),
        backend_(client.backend()),
        options_(options),
        survey_(call, client),
        repacker_(call, backend_) {}

  GcReport run(const RootPtr& root) {
    call_.begin("surveying");
    listed_under_ = root;
    listed_ = list_objects(call_, backend_);
    const auto grace =
        static_cast<Stamp>(std::min<std::int64_t>(options_.grace.count(), INT64_MAX / 1'000'000));
    now_ = stamp_now(backend_);
    expiry_ = now_ - std::min(now_, grace * 1'000'000);
    // With no grace, nothing that is there is too young, though clocks differ a little.
    for (const auto& object : listed_) {
      const Stamp stamp = object.first.second.stamp;
      if (grace == 0 && stamp <= std::max(now_, root->floor) + clock_slack)
        expiry_ = std::max(expiry_, stamp + 1);
    }

    if (options_.dry_run) {
      client_.reading(call_, [&](const RootPtr& current) { attempt(*current); });
    } else {
      commit(call_, client_, root, [&](const Root& current) { return attempt(current); });
      if (!repacker_.damaged_packs.empty())
        report_warning("gc found damaged packs and left them in place; verify names the tensors");
      sweep();
    }
    return report_;
  }

 private:
  /// Only the root that was read before the listing can tell that a pack should have been in it.
  bool is_lost(const Root& root, const Pack& pack) {
    const auto found = listed_.find({Kind::pack, pack.key});
    if (found != listed_.end() && found->second >= pack.size) return false;
    if (root.counter == listed_under_->counter && root.identity == listed_under_->identity)
      suspects_.insert(pack.key);
    return suspects_.contains(pack.key);
  }

  std::optional<Root> attempt(const Root& root) {
    // Another gc may have deleted what was missed.
    if (root.collections != listed_under_->collections) suspects_.clear();
    survey_.take(root, [&](const Pack& pack) { return is_lost(root, pack); });
    report_ = {};
    written_ = 0;
    needed_.clear();
    Root next = root;

    choose_packs(root.floor);
    bool changed = survey_.needs_new_index || !leaving_.empty();
    rewrite_models(next);
    changed |= retire(next);
    const Stamp floor = std::max(root.floor, expiry_);
    if (!changed) {
      for (const Reference& index : root.indexes) needed_.emplace(Kind::index, index.key);
      choose_doomed(floor);
      // A commit has every pusher look at its chunks again.
      if (doomed_.empty()) return {};
    }
    if (changed || root.indexes.size() > 1) {
      std::erase_if(needed_, [&](const ObjectName& object) {
        return object.first == Kind::index &&
               std::ranges::count(root.indexes, object.second, &Reference::key) > 0;
      });
      write_indexes(next);
      choose_doomed(floor);
    }
    next.floor = floor;
    ++next.collections;
    return next;
  }

  /// Decides which packs stay, and copies the live pieces of those that are mostly dead.
  void choose_packs(Stamp floor) {
    std::unordered_map<Key, std::uint64_t> live_bytes;
    for (const auto& [place, live] : survey_.live) live_bytes[place.first] += live.piece.length;
    const auto is_wasteful = [&](const Key& pack) {
      return options_.repack && 2 * live_bytes[pack] < survey_.holdings.packs().at(pack).table_offset;
    };
    std::vector<Piece> movers;
    for (const auto& [place, live] : survey_.live) {
      if (is_wasteful(place.first)) movers.push_back(live.piece);
    }
    if (!options_.dry_run) repacker_.copy(movers, floor);

    kept_ = {};
    leaving_.clear();
    repacked_.clear();
    for (const auto& [key, pack] : survey_.holdings.packs()) {
      if (live_bytes[key] == 0 || (is_wasteful(key) && !repacker_.damaged_packs.contains(key))) {
        leaving_.emplace(key, pack);
        if (live_bytes[key] > 0) repacked_.insert(key);
        written_ += options_.dry_run ? live_bytes[key] : 0;
      } else {
        kept_.add(pack);
        report_.dead_bytes += pack.table_offset - std::min<std::uint64_t>(pack.table_offset, live_bytes[key]);
      }
    }
    report_.repacked_segments = repacked_.size();

    kept_pieces_.clear();
    for (const auto& [place, live] : survey_.live) {
      if (options_.dry_run) break;
      const Piece& piece = leaving_.contains(place.first) ? repacker_.copies.at(place) : live.piece;
      if (!kept_.packs().contains(piece.pack)) {
        kept_.add(repacker_.new_packs.at(piece.pack));
        written_ += repacker_.new_packs.at(piece.pack).size;
      }
      kept_.add(kept_pieces_.emplace_back(piece));
    }
    for (const auto& pack : kept_.packs()) needed_.emplace(Kind::pack, pack.first);
  }

  /// Replaces the manifests that name a pack that is leaving, and the histories that name those.
  void rewrite_models(Root& next) {
    const auto is_leaving = [&](const Key& pack) { return leaving_.contains(pack); };
    std::map<std::string, RemoteHistory> rewritten;
    std::vector<std::pair<Digest, ModelRecord*>> stale;
    for (const auto& [name, history] : survey_.histories) {
      for (const auto& [id, record] : history.models) {
        if (options_.dry_run ||
            std::ranges::none_of(survey_.models.at(record.manifest.key).packs, is_leaving)) {
          needed_.emplace(Kind::manifest, record.manifest.key);
          continue;
        }
        if (!rewritten.contains(name)) rewritten.emplace(name, client_.history(call_, next, name));
        stale.emplace_back(id, &rewritten.at(name).models.at(id));
      }
    }
    call_.together(stale.size(), net::connection_count(8), [&](const Call& branch, std::size_t i) {
      ModelRecord& record = *stale[i].second;
      const auto manifest = client_.manifest(branch, stale[i].first, record);
      record.manifest =
          upload(branch, Kind::manifest, RemoteManifest::encode(manifest->catalog, manifest->hashes, kept_),
                 next.floor);
    });
    for (auto& [name, history] : rewritten)
      next.names.at(name).history = upload(call_, Kind::history, history.encode(), next.floor);
    for (const auto& name : next.names) needed_.emplace(Kind::history, name.second.history.key);
  }

  /// Keeps packs for the length of the grace after their last use, for pulls that are under way. Returns
  /// whether any have had theirs.
  bool retire(Root& next) {
    const auto spare = [&](const Pack& pack) {
      if (needed_.emplace(Kind::pack, pack.key).second) report_.dead_bytes += pack.table_offset;
    };
    const bool expired = std::erase_if(next.retired, [&](const Root::Retired& retired) {
                           if (retired.since <= expiry_ || options_.grace.count() == 0) return true;
                           try {
                             const Object object = Object::fetch(call_, backend_, Kind::index, retired.index);
                             const PieceTable table = PieceTable::of_index(object);
                             std::ranges::for_each(table.packs(), spare);
                           } catch (const CorruptError&) {
                             // No version needs them.
                             return true;
                           }
                           needed_.emplace(Kind::index, retired.index.key);
                           return false;
                         }) > 0;
    if (leaving_.empty() || options_.grace.count() == 0) return expired;
    PieceTableBuilder builder;
    for (const auto& pack : leaving_) {
      builder.add(pack.second);
      spare(pack.second);
    }
    next.retired.push_back({upload(call_, Kind::index, builder.finish(Kind::index), next.floor), now_});
    return expired;
  }

  void write_indexes(Root& next) {
    next.indexes.clear();
    PieceTableBuilder builder;
    const auto finish = [&] {
      if (!builder.empty())
        next.indexes.push_back(upload(call_, Kind::index, builder.finish(Kind::index), next.floor));
      builder = {};
    };
    for (const auto& history : survey_.histories) {
      for (const auto& model : history.second.models) builder.add_model(model.first);
    }
    for (const Piece& piece : kept_pieces_) {
      builder.add(kept_.packs().at(piece.pack));
      builder.add(piece);
      if (builder.size() == most_pieces_in_an_index) finish();
    }
    finish();
  }

  /// An earlier attempt's upload of the same bytes serves, unless another gc's floor has passed it.
  Reference upload(const Call& call, Kind kind, const Object& object, Stamp floor) {
    std::unique_lock lock(mutex_);
    written_ += object.bytes().size();
    if (options_.dry_run) return {};
    const auto known = uploads_.find(object.sum());
    Reference reference = known != uploads_.end() ? known->second : Reference();
    if (known == uploads_.end() || reference.key.stamp < floor) {
      lock.unlock();
      reference = object.upload(call, backend_, kind, floor);
      lock.lock();
    }
    needed_.emplace(kind, reference.key);
    return uploads_[object.sum()] = reference;
  }

  void choose_doomed(Stamp floor) {
    doomed_.clear();
    report_.freed_bytes = report_.removed_segments = 0;
    for (const auto& [object, size] : listed_) {
      if (needed_.contains(object) || object.second.stamp >= floor) continue;
      doomed_.push_back(object.second.path(object.first));
      report_.freed_bytes += size;
      if (object.first == Kind::pack && !repacked_.contains(object.second)) ++report_.removed_segments;
    }
    report_.freed_bytes -= std::min(report_.freed_bytes, written_);
  }

  void sweep() {
    call_.begin("deleting");
    if (!doomed_.empty()) backend_.remove(call_, doomed_);
  }

  const Call& call_;
  Client& client_;
  Backend& backend_;
  const RemoteGcOptions options_;
  RootPtr listed_under_;
  std::map<ObjectName, std::uint64_t> listed_;
  std::unordered_set<Key> suspects_;
  Stamp now_ = 0;
  /// What was uploaded or retired before this has had its grace.
  Stamp expiry_ = 0;
  Survey survey_;
  Repacker repacker_;
  std::unordered_map<Sha256, Reference> uploads_;

  // Of the latest attempt.
  std::map<Key, Pack> leaving_;
  std::unordered_set<Key> repacked_;
  Holdings kept_;
  std::vector<Piece> kept_pieces_;
  std::set<ObjectName> needed_;
  std::vector<std::string> doomed_;
  std::uint64_t written_ = 0;
  GcReport report_;
  /// Guards what `upload` changes.
  std::mutex mutex_;
};

}  // namespace

GcReport collect_garbage(const Call& call, Client& client, const RemoteGcOptions& options) {
  if (options.grace.count() < 0) throw ArgumentError("the grace of gc is negative; give 0 for none");
  client.backend().require_writable();
  return RemoteCollector(call, client, options).run(client.require_root(call));
}

}  // namespace mstore::remote
