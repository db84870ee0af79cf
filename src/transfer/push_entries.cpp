#include "transfer/push_entries.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "store/history_edits.hpp"
#include "transfer/numbering.hpp"

namespace mstore {
namespace {

std::uint64_t number_of_tag(const std::map<std::string, std::uint64_t>& tags, const std::string& tag) {
  return tags.contains(tag) ? tags.at(tag) : 0;
}

}  // namespace

void require_expected(History& remote, const NameToPush& name, const Expect& expect) {
  if (!expect.number) return;
  std::optional<Commit> holder = remote.numbered(number_of_tag(remote.tags(), name.expected_tag));
  if (name.expected_tag.empty() && remote.size() > 0) holder = remote.commits().back();
  const Commit& pushed = name.requests.commits.back();
  if (!holder || holder->id != pushed.id || holder->created != pushed.created)
    edit::require_expected(remote, name.expected_tag, expect);
}

std::vector<Digest> enter_versions(remote::RemoteHistory& remote, NameToPush& name, History& now,
                                   std::span<const Prepared> batch, std::vector<Commit>& copies) {
  std::vector<Commit> arrivals;
  for (const Prepared& version : batch) {
    Commit& commit = arrivals.emplace_back(name.requests.commits[version.position]);
    commit.bytes_added = name.tallies[version.position].moved_bytes;
    copies[version.position] = {};
    const auto known = remote.models.find(commit.id);
    // It has been removed since this push began.
    if (!version.manifest && known == remote.models.end()) throw StockOutdated();
    if (!version.manifest) continue;
    if (known != remote.models.end() && known->second.seal != version.record.seal) {
      throw ConflictError(cat("another model of ", remote.versions.describe(), " has the id ",
                              commit.id.hex(), ", which one of them was made to have; nothing was pushed"));
    }
    remote.models[commit.id] = version.record;
  }

  // This push's earlier batches must not make its later ones look old.
  std::set<std::uint64_t> own;
  for (const Commit& copy : copies) own.insert(copy.number);
  std::vector<Commit> others = remote.versions.commits();
  std::erase_if(others, [&](const Commit& commit) { return own.contains(commit.number); });
  const std::vector<Commit> source = with_later_commits(name.history, now);
  const CopyNumbering::Outcome outcome =
      CopyNumbering(source, others, CopyNumbering::Numbers::own).enter(remote.versions, arrivals);

  for (std::size_t i = 0; i < batch.size(); ++i) copies[batch[i].position] = outcome.commits[i];
  std::vector<Digest> added;
  for (const Commit& commit : outcome.added) added.push_back(commit.id);
  return added;
}

std::vector<std::string> move_tags(History& remote, const NameToPush& name, const History& now,
                                   std::span<const Commit> copies) {
  const std::vector<Commit>& commits = name.requests.commits;
  std::vector<std::string> moved;
  for (const auto& [tag, number] : name.requests.tags) {
    // It has moved on in both places, so a later push has overtaken this one.
    if (number_of_tag(now.tags(), tag) != number &&
        number_of_tag(remote.tags(), tag) != number_of_tag(*name.remote_tags_before, tag))
      continue;
    const auto position = std::ranges::lower_bound(commits, number, {}, &Commit::number) - commits.begin();
    const Commit& copy = copies[static_cast<std::size_t>(position)];
    if (!remote.numbered(copy.number)) throw StockOutdated();
    // Former holders that come along say where a rollback leads.
    const bool comes_with_its_past = name.requests.tags.contains(tag + "~1");
    if (comes_with_its_past ? remote.set_tag(tag, copy.number) : edit::move_tag(remote, tag, copy.number))
      moved.push_back(cat(remote.name(), ":", tag));
  }
  return moved;
}

}  // namespace mstore
