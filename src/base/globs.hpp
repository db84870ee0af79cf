#pragma once

#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace mstore {

/// As `matches_any`, for many names: each costs about the same however many globs there are.
class GlobSet {
 public:
  explicit GlobSet(const std::vector<std::string>& globs);
  GlobSet(const GlobSet&) = delete;
  GlobSet& operator=(const GlobSet&) = delete;

  bool empty() const { return names_.empty(); }
  bool matches(const std::string& name) const;
  /// The globs that `matches` tries, unless the name is itself in the set.
  std::vector<const std::string*> candidates(std::string_view name) const;

 private:
  /// Every glob, since each also matches itself. The other members point into it.
  std::unordered_set<std::string> names_;
  /// Globs with wildcards, each under a text that all its matches contain.
  std::unordered_map<std::string_view, std::vector<const std::string*>> by_literal_;
  std::set<std::size_t> literal_lengths_;
  std::vector<const std::string*> always_tried_;
};

/// The glob for this text alone.
std::string glob_matching(std::string_view text);
/// The glob for names that contain this text.
std::string glob_containing(std::string_view text);

}  // namespace mstore
