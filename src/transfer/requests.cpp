#include "transfer/requests.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace mstore {

std::vector<RefsOfName> group_by_name(const std::vector<Ref>& refs, bool all) {
  std::vector<RefsOfName> names;
  std::map<std::string, std::size_t> positions;
  for (std::size_t i = 0; i < refs.size(); ++i) {
    ParsedRef ref = parse_ref(refs[i].text());
    if (all && ref.kind != ParsedRef::Kind::newest) {
      throw ArgumentError(
          cat("'all' moves every version of a name, and ", quote(refs[i].text()), " names one; drop either"));
    }
    const auto [known, fresh] = positions.try_emplace(ref.name, names.size());
    if (fresh) names.push_back({ref.name});
    names[known->second].refs.emplace_back(i, std::move(ref));
  }
  return names;
}

NameRequests find_requests(History& source, const RefsOfName& refs, bool all,
                           const std::function<ParsedRef(const ParsedRef&)>& unsealed) {
  source.require();
  NameRequests requests;
  if (all) {
    requests.commits = source.commits();
    requests.tags = source.tags();
    for (const Commit& commit : requests.commits)
      requests.lines.emplace_back(refs.refs[0].first, commit.number);
    return requests;
  }
  std::map<std::uint64_t, Commit> commits;
  for (const auto& [position, ref] : refs.refs) {
    const Commit commit = source.find(unsealed ? unsealed(ref) : ref);
    commits.emplace(commit.number, commit);
    requests.lines.emplace_back(position, commit.number);
    if (ref.kind == ParsedRef::Kind::tag) requests.tags[ref.text] = commit.number;
    if (ref.kind == ParsedRef::Kind::seal) requests.sealed.insert(commit.number);
  }
  for (const auto& commit : commits) requests.commits.push_back(commit.second);
  return requests;
}

void TransferTally::add(const NameRequests& requests, const std::vector<Version>& versions,
                        std::vector<VersionTally> tallies) {
  for (const auto& [position, number] : requests.lines) {
    const auto at = static_cast<std::size_t>(
        std::ranges::lower_bound(requests.commits, number, {}, &Commit::number) - requests.commits.begin());
    lines_.emplace(position, std::pair(versions[at], tallies[at]));
    // A version that two refs name moved once.
    report_.moved_bytes += std::exchange(tallies[at].moved_bytes, 0);
    report_.raw_bytes += std::exchange(tallies[at].raw_bytes, 0);
  }
}

void TransferTally::add_moved_tags(const std::vector<std::string>& tags) {
  report_.moved_tags.insert(report_.moved_tags.end(), tags.begin(), tags.end());
}

TransferReport TransferTally::finish(std::uint64_t requests) {
  for (auto& [position, line] : lines_) {
    report_.versions.push_back(std::move(line.first));
    report_.moved_bytes_each.push_back(line.second.moved_bytes);
    report_.bases.push_back(std::move(line.second.base));
    add_saturating(report_.logical_bytes, line.second.logical_bytes);
  }
  report_.requests = requests;
  return std::move(report_);
}

}  // namespace mstore
