#include "store/history_edits.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "store/commit.hpp"

namespace mstore::edit {
namespace {

std::vector<Version> newest_first(const History& history, const std::vector<Commit>& commits) {
  return history.versions({commits.rbegin(), commits.rend()});
}

std::vector<Version> erase(History& history, const std::vector<Commit>& doomed) {
  std::vector<Version> removed = newest_first(history, doomed);
  history.erase(doomed);
  return removed;
}

/// The numbers of `TAG~1`, `TAG~2` and so on, by their steps. Removing a version leaves a gap among those.
std::map<std::uint64_t, std::uint64_t> former_holders(const History& history, const std::string& tag) {
  std::map<std::uint64_t, std::uint64_t> holders;
  const std::string prefix = tag + "~";
  for (auto at = history.tags().lower_bound(prefix);
       at != history.tags().end() && at->first.starts_with(prefix); ++at) {
    const std::uint64_t step = std::strtoull(at->first.c_str() + prefix.size(), nullptr, 10);
    if (step > 0 && at->first == cat(prefix, step)) holders[step] = at->second;
  }
  return holders;
}

/// Takes the former holders' tags away, and returns their numbers, the latest first.
std::vector<std::uint64_t> take_former_holders(History& history, const std::string& tag) {
  std::vector<std::uint64_t> numbers;
  for (const auto& [step, number] : former_holders(history, tag)) {
    history.erase_tag(cat(tag, "~", step));
    numbers.push_back(number);
  }
  return numbers;
}

void set_former_holders(History& history, const std::string& tag, std::span<const std::uint64_t> numbers) {
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    check_tag(cat(tag, "~", i + 1));
    history.set_tag(cat(tag, "~", i + 1), numbers[i]);
  }
}

bool shift(History& history, const std::string& tag, std::uint64_t number, std::size_t keep) {
  const auto held = history.tags().find(tag);
  if (held == history.tags().end()) return history.set_tag(tag, number);
  // So that repeating the call changes nothing.
  if (held->second == number) return false;
  std::vector<std::uint64_t> former = take_former_holders(history, tag);
  former.insert(former.begin(), held->second);
  set_former_holders(history, tag, std::span(former).first(std::min(keep, former.size())));
  return history.set_tag(tag, number);
}

}  // namespace

void require_expected(const History& history, const std::string& tag, const Expect& expect) {
  if (!expect.number) return;
  std::optional<Commit> holder;
  if (tag.empty() && history.size() > 0) holder = history.at(history.size() - 1);
  if (history.tags().contains(tag)) holder = history.numbered(history.tags().at(tag));
  const std::uint64_t number = holder ? holder->number : 0;
  if (number == *expect.number && (!holder || expect.id.empty() || expect.id == holder->id.hex())) return;

  const auto spelt = [&](std::uint64_t which, const std::string& id) {
    if (which == 0) return std::string("none");
    return cat("v", which, number == *expect.number ? cat("@", printable(id)) : "");
  };
  throw ConflictError(cat(tag.empty() ? "the newest version" : cat("the version with the tag ", quote(tag)),
                          " of ", history.describe(), " is ", spelt(number, holder ? holder->id.hex() : ""),
                          ", and ", spelt(*expect.number, expect.id),
                          " was expected; nothing was changed, so look again and decide anew"));
}

Version tag(History& history, const ParsedRef& ref, const std::string& tag, const Expect& expect) {
  const Commit commit = history.find(ref);
  require_expected(history, tag, expect);
  history.set_tag(tag, commit.number);
  return history.version(commit);
}

Version promote(History& history, const ParsedRef& ref, const std::string& tag,
                const PromoteOptions& options) {
  const Commit commit = history.find(ref);
  require_expected(history, tag, options.expect);
  shift(history, tag, commit.number, options.keep);
  return history.version(commit);
}

Version rollback(History& history, const std::string& tag) {
  const std::vector<std::uint64_t> former = take_former_holders(history, tag);
  const ParsedRef holder{history.name(), ParsedRef::Kind::tag, 0, tag};
  if (former.empty()) {
    history.find(holder);
    throw NotFoundError(cat("the tag ", quote(tag), " of ", history.describe(), " has no former holder, ",
                            quote(tag + "~1"), ", to go back to; promote the version that you want"));
  }
  history.set_tag(tag, former.front());
  set_former_holders(history, tag, std::span(former).subspan(1));
  return history.version(history.find(holder));
}

bool move_tag(History& history, const std::string& tag, std::uint64_t number) {
  const std::size_t remembered = former_holders(history, tag).size();
  if (remembered == 0) return history.set_tag(tag, number);
  return shift(history, tag, number, std::max(remembered, PromoteOptions().keep));
}

ParsedRef parse_removal(const Ref& ref, bool all) {
  ParsedRef parsed = parse_ref(ref.text());
  if (all && parsed.kind != ParsedRef::Kind::newest) {
    throw ArgumentError(
        cat("'all' removes every version of a name, and ", quote(ref.text()), " names one; drop either"));
  }
  return parsed;
}

std::vector<Version> remove(History& history, const ParsedRef& ref, bool all) {
  const Commit commit = history.find(ref);
  if (ref.kind == ParsedRef::Kind::newest && !all) {
    throw ArgumentError(cat(quote(ref.name), " names a whole history; remove one version, such as ",
                            quote(history.version(commit).ref()),
                            ", or pass 'all' (--all) to remove every one"));
  }
  return erase(history, all ? std::vector(history.commits()) : std::vector{commit});
}

std::vector<Version> prune(History& history, std::size_t keep, const PruneOptions& options) {
  using std::chrono::milliseconds;
  if (options.older_than && options.older_than->count() < 0)
    throw ArgumentError("older_than is negative; give the age that a version must have reached");
  const auto in_milliseconds = [](std::int64_t time) {
    return std::chrono::duration_cast<milliseconds>(std::chrono::nanoseconds(time));
  };
  const milliseconds now = in_milliseconds(commit_time());
  std::set<std::uint64_t> tagged;
  for (const auto& tag : history.tags()) tagged.insert(tag.second);
  std::vector<Commit> doomed = history.commits();
  doomed.resize(doomed.size() - std::min(keep, doomed.size()));
  std::erase_if(doomed, [&](const Commit& commit) {
    return tagged.contains(commit.number) ||
           (options.older_than && now - in_milliseconds(commit.created) < *options.older_than);
  });
  return erase(history, doomed);
}

std::vector<Version> log(History& history) {
  return newest_first(history, history.commits());
}

}  // namespace mstore::edit
