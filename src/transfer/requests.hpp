#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "mstore/reports.hpp"
#include "store/history.hpp"

// What the refs of a push or a pull ask for, and the report that answers them.
namespace mstore {

struct RefsOfName {
  std::string name;
  /// Each with its position among all the refs.
  std::vector<std::pair<std::size_t, ParsedRef>> refs;
};

/// In the order of each name's first ref. Throws `ArgumentError` for a malformed one.
std::vector<RefsOfName> group_by_name(const std::vector<Ref>& refs, bool all);

struct NameRequests {
  /// Each once, by rising number.
  std::vector<Commit> commits;
  /// The tags to move, with the source's numbers.
  std::map<std::string, std::uint64_t> tags;
  /// The numbers that were asked for by a seal.
  std::set<std::uint64_t> sealed;
  /// For each line of the report: the position of its ref, and the source's number.
  std::vector<std::pair<std::size_t, std::uint64_t>> lines;
};

/// `unsealed` may be empty; it turns a ref into one that the history can find.
NameRequests find_requests(History& source, const RefsOfName& refs, bool all,
                           const std::function<ParsedRef(const ParsedRef&)>& unsealed);

struct VersionTally {
  std::uint64_t moved_bytes = 0;
  std::uint64_t raw_bytes = 0;
  std::uint64_t logical_bytes = 0;
  std::string base;
};

class TransferTally {
 public:
  /// `versions` and `tallies` have one item for each of the commits.
  void add(const NameRequests& requests, const std::vector<Version>& versions,
           std::vector<VersionTally> tallies);
  void add_moved_tags(const std::vector<std::string>& tags);
  /// Forgets the versions, but not the bytes and the tags that have moved.
  void begin_again() { lines_.clear(); }
  TransferReport finish(std::uint64_t requests);

 private:
  std::multimap<std::size_t, std::pair<Version, VersionTally>> lines_;
  TransferReport report_;
};

}  // namespace mstore
