#include "store/upkeep/usage.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "os/occupied.hpp"
#include "store/checkouts.hpp"
#include "store/snapshot.hpp"
#include "store/upkeep/census.hpp"

namespace mstore {
namespace {

std::uint64_t bytes_under(const std::string& path) {
  const std::optional<os::Status> status = os::status(path);
  if (!status || !status->is_directory()) return status ? status->size : 0;
  std::uint64_t total = 0;
  for (const std::string& name : os::list_directory(path)) {
    if (const auto file = os::status(path + "/" + name); file && file->is_regular()) total += file->size;
  }
  return total;
}

std::uint64_t collectable(const Census::Tally& tally) {
  return tally.wasteful() ? tally.dead_bytes() : 0;
}

}  // namespace

UsageReport measure_usage(const StoreDirectory& store) {
  UsageReport report;
  if (!store.exists()) return report;
  const Census census = Census::take(store);
  for (const Census::Name& name : census.names) {
    report.names.push_back({name.name, name.versions, name.logical_bytes});
    add_saturating(report.logical_bytes, name.logical_bytes);
  }
  std::map<std::pair<std::uint32_t, Digest>, std::uint64_t> held_alone;
  for (const auto& [location, chunk] : census.live) {
    if (chunk.user != Census::several) held_alone[{chunk.user, location.segment}] += chunk.length;
  }
  for (const auto& [holder, bytes] : held_alone) {
    const Census::Tally& now = census.segments.at(holder.second);
    const Census::Tally after{
        .table_sound = now.table_sound, .chunk_bytes = now.chunk_bytes, .live_bytes = now.live_bytes - bytes};
    report.names[holder.first].exclusive_bytes += bytes;
    report.names[holder.first].freeable_bytes += collectable(after) - collectable(now);
  }
  std::ranges::sort(report.names, {}, &NameUsage::name);

  for (const auto& segment : census.segments) report.stored_bytes += segment.second.chunk_bytes;
  report.dead_bytes = census.dead_bytes();
  for (const std::string& directory : {store.root(), store.arena(), store.manifests(), store.refs()})
    report.disk_bytes += bytes_under(directory);
  // An unfinished pull or download has holes.
  for (const std::string& name : os::list_directory(store.tmp()))
    report.disk_bytes += os::occupied_bytes(store.tmp() + "/" + name);
  report.checkout_bytes = Checkouts(store.checkouts(), store.context()).total_size();
  report.disk_bytes += report.checkout_bytes;
  return report;
}

Sharing find_sharing(const StoreDirectory& store, const Ref& ref) {
  const Snapshot snapshot = open_snapshot(store, ref.text(), true);
  const Manifest& manifest = snapshot.model->manifest();
  std::unordered_map<Location, bool> shared;
  std::uint64_t stored_bytes = 0;
  manifest.for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
    if (!chunk.zero() && shared.emplace(manifest.location(chunk), false).second) stored_bytes += chunk.length;
  });

  Sharing sharing;
  std::set<std::string> sharers;
  // By segment, the chunks that no other name has been seen to use.
  std::unordered_map<Digest, std::size_t> unshared;
  for (const auto& chunk : shared) ++unshared[chunk.first.segment];
  const auto compare = [&](const Manifest& other, bool known_to_share) {
    const auto may_tell_more = [&](const Digest& segment) {
      const auto found = unshared.find(segment);
      return found != unshared.end() && (found->second > 0 || !known_to_share);
    };
    if (std::ranges::none_of(other.segments(), may_tell_more)) return known_to_share;
    other.for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
      const auto found = shared.find(other.location(chunk));
      if (found == shared.end()) return;
      known_to_share = true;
      if (std::exchange(found->second, true)) return;
      sharing.shared_bytes += chunk.length;
      --unshared[found->first.segment];
    });
    return known_to_share;
  };
  // Whether each model that has been read shares a chunk, where that was settled.
  std::unordered_map<Digest, bool> shares;
  for (const Digest& hash : store.name_hashes()) {
    try {
      History history = History::read(store, hash);
      if (history.name() == snapshot.version.name) continue;
      for (const Commit& commit : history.commits()) {
        const bool known = sharers.contains(history.name());
        if (known && sharing.shared_bytes == stored_bytes) break;
        if (const auto settled = shares.find(commit.id); settled != shares.end()) {
          if (settled->second) sharers.insert(history.name());
        } else if (const std::optional<Manifest> other = read_manifest(store, commit.id)) {
          if (compare(*other, known)) sharers.insert(history.name());
          if (!known) shares[commit.id] = sharers.contains(history.name());
        }
      }
    } catch (const CorruptError&) {
      // Damage to another model is for verify to report, and must not keep this one from being inspected.
    }
  }
  sharing.names.assign(sharers.begin(), sharers.end());

  const Description& description = manifest.description();
  sharing.storages.resize(description.storages.size());
  manifest.for_each_chunk([&](std::uint32_t storage, const ChunkRecord& chunk) {
    if (!chunk.zero() && shared[manifest.location(chunk)]) sharing.storages[storage] += chunk.length;
  });
  for (std::size_t i = 0; i < sharing.storages.size(); ++i) {
    sharing.storages[i] /= static_cast<double>(std::max<std::uint64_t>(description.storages[i].size(), 1));
  }
  return sharing;
}

}  // namespace mstore
