#include "remote/upkeep/gc_plan.hpp"

#include <algorithm>

namespace mstore::remote {
namespace {

constexpr std::size_t most_pieces_in_an_index = 2'000'000;

}  // namespace

GcPlan::GcPlan(const Call& call, Client& client, const GcTerms& terms, const Root& root, Survey& survey,
               Repacker& repacker)
    : call_(call),
      client_(client),
      terms_(terms),
      survey_(survey),
      identity_(root.identity),
      collections_(root.collections),
      floor_(root.floor) {
  choose_packs(repacker);
  rewrite_manifests();
  retire(root);
  changes_anything_ |= survey.needs_new_index || !leaving_.empty();
}

/// Decides which packs stay, and copies the live pieces of those that are mostly dead.
void GcPlan::choose_packs(Repacker& repacker) {
  std::unordered_map<Key, std::uint64_t> live_bytes;
  for (const auto& [place, live] : survey_.live) live_bytes[place.first] += live.piece.length;
  const auto is_wasteful = [&](const Key& pack) {
    return terms_.repack && 2 * live_bytes[pack] < survey_.holdings.packs().at(pack).table_offset;
  };
  std::vector<Piece> movers;
  for (const auto& [place, live] : survey_.live) {
    if (is_wasteful(place.first)) movers.push_back(live.piece);
  }
  if (!terms_.dry_run) repacker.copy(movers, floor_);

  for (const auto& [key, pack] : survey_.holdings.packs()) {
    if (live_bytes[key] == 0 || (is_wasteful(key) && !repacker.damaged_packs.contains(key))) {
      leaving_.emplace(key, pack);
      if (live_bytes[key] > 0) repacked_.insert(key);
      written_ += terms_.dry_run ? live_bytes[key] : 0;
    } else {
      kept_.add(pack);
      dead_bytes_ += pack.table_offset - std::min<std::uint64_t>(pack.table_offset, live_bytes[key]);
    }
  }
  for (const auto& [place, live] : survey_.live) {
    if (terms_.dry_run) break;
    if (kept_pieces_.size() % 4096 == 0) call_.report();
    const Piece& piece = leaving_.contains(place.first) ? repacker.copies.at(place) : live.piece;
    if (!kept_.packs().contains(piece.pack)) {
      kept_.add(repacker.new_packs.at(piece.pack));
      written_ += repacker.new_packs.at(piece.pack).size;
    }
    kept_.add(kept_pieces_.emplace_back(piece));
  }
  for (const auto& pack : kept_.packs()) needed_.emplace(Kind::pack, pack.first);
}

/// Replaces those that name a pack that is leaving.
void GcPlan::rewrite_manifests() {
  const auto is_leaving = [&](const Key& pack) { return leaving_.contains(pack); };
  std::vector<std::pair<Digest, ModelRecord>> stale;
  for (const auto& history : survey_.histories) {
    for (const auto& [id, record] : history.second.models) {
      if (!manifests_.emplace(record.manifest.key, record.manifest).second) continue;
      if (!terms_.dry_run && std::ranges::any_of(survey_.models.at(record.manifest.key).packs, is_leaving)) {
        stale.emplace_back(id, record);
      } else {
        needed_.emplace(Kind::manifest, record.manifest.key);
      }
    }
  }
  call_.together(stale.size(), net::connection_count(8), [&](const Call& branch, std::size_t i) {
    const auto& [id, record] = stale[i];
    const auto manifest = client_.manifest(branch, id, record);
    manifests_.at(record.manifest.key) = upload(
        branch, Kind::manifest, RemoteManifest::encode(branch, manifest->catalog, manifest->hashes, kept_));
  });
}

/// Keeps packs for the length of the grace after their last use, for pulls that are under way.
void GcPlan::retire(const Root& root) {
  const auto spare = [&](const Pack& pack) {
    if (needed_.emplace(Kind::pack, pack.key).second) dead_bytes_ += pack.table_offset;
  };
  for (const Root::Retired& retired : root.retired) {
    if (retired.since <= terms_.expiry || !terms_.has_grace) continue;
    try {
      const PieceTable table =
          PieceTable::of_index(Object::fetch(call_, client_.backend(), Kind::index, retired.index));
      std::ranges::for_each(table.packs(), spare);
      needed_.emplace(Kind::index, retired_.emplace_back(retired).index.key);
    } catch (const CorruptError&) {
      // No version needs them.
    }
  }
  changes_anything_ |= retired_.size() < root.retired.size();
  if (leaving_.empty() || !terms_.has_grace) return;
  PieceTableBuilder builder;
  for (const auto& pack : leaving_) {
    builder.add(pack.second);
    spare(pack.second);
  }
  retired_.push_back({upload(call_, Kind::index, builder.finish(Kind::index)), terms_.now});
}

void GcPlan::write_indexes() {
  std::vector<Reference> written;
  PieceTableBuilder builder;
  const auto finish = [&] {
    if (!builder.empty()) written.push_back(upload(call_, Kind::index, builder.finish(Kind::index)));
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
  indexes_ = std::move(written);
}

/// New manifests stay as they are, and with them every pack that they name, even one that was to leave. The
/// pushers' own indexes do not, since they may have joined others that list dead packs.
void GcPlan::keep_what_was_pushed(const Root& root) {
  const auto keep = [&](const Key& pack) {
    pushed_.add(survey_.holdings.packs().at(pack));
    needed_.emplace(Kind::pack, pack);
  };
  for (const Piece& piece :
       survey_.catch_up(root, [&](const Key& key) { return manifests_.contains(key); })) {
    if (survey_.live.contains(piece.place()) && !leaving_.contains(piece.pack)) continue;
    keep(piece.pack);
    pushed_.add(piece);
  }
  for (const auto& history : survey_.histories) {
    for (const auto& [id, record] : history.second.models) {
      if (!manifests_.emplace(record.manifest.key, record.manifest).second) continue;
      needed_.emplace(Kind::manifest, record.manifest.key);
      std::ranges::for_each(survey_.models.at(record.manifest.key).packs, keep);
      pushed_.add_model(id);
      pushed_index_.reset();
    }
  }
  if (!pushed_index_ && !pushed_.empty())
    pushed_index_ = upload(call_, Kind::index, pushed_.finish(Kind::index));
}

Reference GcPlan::history_for(const Root& root, const std::string& name) {
  const Reference& current = root.names.at(name).history;
  if (const auto known = histories_.find(current.key); known != histories_.end()) return known->second;
  const auto is_replaced = [&](const auto& model) {
    return manifests_.at(model.second.manifest.key) != model.second.manifest;
  };
  RemoteHistory& history = survey_.histories.at(name);
  if (std::ranges::none_of(history.models, is_replaced)) return current;
  RemoteHistory rewritten{History::in_memory(name, client_.location(), history.versions.counter(),
                                             history.versions.commits(), history.versions.tags()),
                          history.models};
  for (auto& model : rewritten.models) model.second.manifest = manifests_.at(model.second.manifest.key);
  return histories_[current.key] = upload(call_, Kind::history, rewritten.encode());
}

Root GcPlan::apply(const Root& root, std::set<ObjectName>& needed) {
  if (!indexes_) write_indexes();
  keep_what_was_pushed(root);
  Root next = root;
  for (auto& [name, entry] : next.names) entry.history = history_for(root, name);
  next.indexes = indexes_.value();
  if (pushed_index_) next.indexes.push_back(*pushed_index_);
  next.retired = retired_;
  next.floor = std::max(root.floor, terms_.expiry);
  ++next.collections;

  needed = needed_;
  for (const auto& name : next.names) needed.emplace(Kind::history, name.second.history.key);
  return next;
}

Reference GcPlan::upload(const Call& call, Kind kind, const Object& object) {
  const Reference reference =
      terms_.dry_run ? Reference() : object.upload(call, client_.backend(), kind, floor_);
  const std::lock_guard lock(mutex_);
  written_ += object.bytes().size();
  needed_.emplace(kind, reference.key);
  return reference;
}

}  // namespace mstore::remote
