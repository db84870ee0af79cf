#include "remote/upkeep/listing.hpp"
#include "remote/upkeep/survey.hpp"
#include "remote/upkeep/upkeep.hpp"

namespace mstore::remote {
namespace {

/// For a remote that cannot be listed: what its root leads to.
std::map<ObjectName, std::uint64_t> named_objects(const Root& root, const Survey& survey) {
  std::map<ObjectName, std::uint64_t> sizes;
  for (const auto& [key, pack] : survey.holdings.packs()) sizes[{Kind::pack, key}] = pack.size;
  for (const Reference& index : root.indexes) sizes[{Kind::index, index.key}] = index.size;
  for (const auto& [name, entry] : root.names) {
    sizes[{Kind::history, entry.history.key}] = entry.history.size;
    for (const auto& model : survey.histories.at(name).models)
      sizes[{Kind::manifest, model.second.manifest.key}] = model.second.manifest.size;
  }
  return sizes;
}

}  // namespace

RemoteUsageReport measure_usage(const Call& call, Client& client) {
  RemoteUsageReport report;
  RootPtr root = client.root(call);
  if (!root) return report;
  Survey survey(call, client);
  client.reading(call, [&](const RootPtr& current) { survey.take(*(root = current)); });

  std::map<const std::string*, std::uint64_t> exclusive;
  for (const auto& [place, live] : survey.live) {
    report.coded_bytes += live.piece.length;
    exclusive[live.owner] += live.piece.length;
  }
  for (auto& [name, history] : survey.histories) {
    if (history.versions.size() == 0) continue;
    NameUsage usage{name, history.versions.size(), 0, exclusive[&name], exclusive[&name]};
    for (const Commit& commit : history.versions.commits())
      add_saturating(usage.logical_bytes,
                     survey.models.at(history.models.at(commit.id).manifest.key).logical_bytes);
    add_saturating(report.logical_bytes, usage.logical_bytes);
    report.names.push_back(usage);
  }
  report.raw_bytes = survey.raw_bytes;

  std::map<ObjectName, std::uint64_t> sizes = named_objects(*root, survey);
  try {
    sizes.merge(list_objects(call, client.backend()));
  } catch (const UnsupportedError&) {
    // Plain HTTP has no listing.
  } catch (const RemoteError& error) {
    if (error.status() != 403) throw;
  }
  report.disk_bytes = root->encode().bytes().size();
  for (const auto& [object, size] : sizes) {
    report.disk_bytes += size;
    if (object.first != Kind::pack) continue;
    const auto known = survey.holdings.packs().find(object.second);
    report.stored_bytes += known != survey.holdings.packs().end() ? known->second.table_offset : size;
  }
  report.dead_bytes = report.stored_bytes - std::min(report.stored_bytes, report.coded_bytes);
  return report;
}

}  // namespace mstore::remote
