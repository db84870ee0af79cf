#include "base/globs.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

namespace mstore {
namespace {

constexpr std::string_view special = "*?[\\";
/// Trying this many globs costs less than looking up the parts of a name.
constexpr std::size_t few_globs = 8;

/// Where plain text resumes after the special character at `at`, or npos where that is not sure.
std::size_t skip_special(std::string_view glob, std::size_t at) {
  if (glob[at] == '\\') return at + 2;
  if (glob[at] != '[') return at + 1;
  const std::size_t first = at + (glob.substr(at + 1).find_first_of("!^") == 0 ? 2 : 1);
  // A ']' that comes first is a member of the set, and classes and escapes can hold more.
  const std::size_t end = glob.find(']', first + 1);
  return end < glob.find_first_of("[\\", first) ? end + 1 : std::string_view::npos;
}

/// Texts that every match of the glob contains.
std::vector<std::string_view> literals_of(std::string_view glob) {
  std::vector<std::string_view> literals;
  for (std::size_t at = 0; at < glob.size();) {
    const std::size_t end = std::min(glob.find_first_of(special, at), glob.size());
    if (end > at) literals.push_back(glob.substr(at, end - at));
    at = end < glob.size() ? skip_special(glob, end) : end;
  }
  return literals;
}

}  // namespace

GlobSet::GlobSet(const std::vector<std::string>& globs) : names_(globs.begin(), globs.end()) {
  std::vector<const std::string*> wild;
  for (const std::string& glob : names_) {
    if (glob.find_first_of(special) != std::string::npos) wild.push_back(&glob);
  }
  std::unordered_map<std::string_view, std::size_t> uses;
  for (const std::string* glob : wild) {
    for (const std::string_view literal : literals_of(*glob)) ++uses[literal];
  }
  for (const std::string* glob : wild) {
    const std::vector<std::string_view> literals = literals_of(*glob);
    if (literals.empty() || wild.size() <= few_globs) {
      always_tried_.push_back(glob);
      continue;
    }
    const std::string_view rarest = *std::ranges::min_element(
        literals, {}, [&](std::string_view literal) { return std::pair(uses.at(literal), ~literal.size()); });
    by_literal_[rarest].push_back(glob);
    literal_lengths_.insert(rarest.size());
  }
}

bool GlobSet::matches(const std::string& name) const {
  return names_.contains(name) || std::ranges::any_of(candidates(name), [&](const std::string* glob) {
           return fnmatch(glob->c_str(), name.c_str(), 0) == 0;
         });
}

std::vector<const std::string*> GlobSet::candidates(std::string_view name) const {
  std::vector<const std::string*> found = always_tried_;
  std::set<std::string_view> seen;
  for (const std::size_t length : literal_lengths_) {
    for (std::size_t at = 0; at + length <= name.size(); ++at) {
      const auto entry = by_literal_.find(name.substr(at, length));
      if (entry != by_literal_.end() && seen.insert(entry->first).second)
        found.insert(found.end(), entry->second.begin(), entry->second.end());
    }
  }
  return found;
}

std::string glob_matching(std::string_view text) {
  std::string glob;
  for (const char letter : text) {
    if (special.find(letter) != std::string_view::npos) glob += '\\';
    glob += letter;
  }
  return glob;
}

std::string glob_containing(std::string_view text) {
  return "*" + glob_matching(text) + "*";
}

}  // namespace mstore
