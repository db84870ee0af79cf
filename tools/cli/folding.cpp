#include "folding.hpp"

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>

#include "base/text.hpp"

namespace mstore::cli {
namespace {

/// A name as text, number, text, and so on.
struct Pieces {
  std::vector<std::string> texts{""};
  std::vector<std::uint64_t> numbers;
};

Pieces split(const std::string& name) {
  Pieces pieces;
  for (std::size_t at = 0; at < name.size();) {
    const std::size_t end = std::min(name.find_first_not_of("0123456789", at), name.size());
    // "h.3" and "layer_3" count, but "fc1" and "007" are names of their own.
    const bool separate =
        at == 0 || std::isalpha(static_cast<unsigned char>(name[at - 1])) == 0 || name.size() == end;
    if (end > at && end - at < 10 && separate && (name[at] != '0' || end - at == 1) &&
        pieces.numbers.size() < 16) {
      pieces.numbers.push_back(std::stoull(name.substr(at, end - at)));
      pieces.texts.emplace_back();
    } else {
      pieces.texts.back() += name.substr(at, std::max<std::size_t>(end - at, 1));
    }
    at = std::max(end, at + 1);
  }
  return pieces;
}

std::string ranges_text(const std::set<std::uint64_t>& numbers) {
  if (numbers.size() == 1) return cat(*numbers.begin());
  std::vector<std::string> ranges;
  for (auto at = numbers.begin(); at != numbers.end();) {
    const std::uint64_t first = *at;
    std::uint64_t last = first;
    for (++at; at != numbers.end() && *at == last + 1; ++at) ++last;
    ranges.push_back(first == last ? cat(first) : cat(first, "-", last));
  }
  return cat("[", join(ranges, ","), "]");
}

void fold_alike(const std::vector<Pieces>& all, const std::vector<std::size_t>& members,
                std::vector<Fold>& folds) {
  const Pieces& first = all[members[0]];
  std::vector<std::set<std::uint64_t>> values(first.numbers.size());
  std::set<std::vector<std::uint64_t>> distinct;
  for (const std::size_t member : members) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i].insert(all[member].numbers[i]);
    distinct.insert(all[member].numbers);
  }
  std::size_t combinations = 1;
  for (const auto& numbers : values)
    combinations = std::min(combinations * numbers.size(), members.size() + 1);
  if (combinations == distinct.size()) {
    std::string name = first.texts[0];
    for (std::size_t i = 0; i < values.size(); ++i) name += ranges_text(values[i]) + first.texts[i + 1];
    folds.push_back({name, members});
    return;
  }
  // Ranges would claim names that are not there, so the outermost number that varies is spelled out.
  const auto position = static_cast<std::size_t>(
      std::ranges::find_if(values, [](const auto& numbers) { return numbers.size() > 1; }) - values.begin());
  std::map<std::uint64_t, std::vector<std::size_t>> parts;
  for (const std::size_t member : members) parts[all[member].numbers[position]].push_back(member);
  for (const auto& part : parts) fold_alike(all, part.second, folds);
}

}  // namespace

std::vector<Fold> fold(const std::vector<Foldable>& items) {
  std::vector<Pieces> all;
  std::map<std::pair<std::vector<std::string>, std::string>, std::vector<std::size_t>> alike;
  for (std::size_t i = 0; i < items.size(); ++i) {
    all.push_back(split(items[i].name));
    alike[{all.back().texts, items[i].likeness}].push_back(i);
  }
  std::vector<Fold> folds;
  for (const auto& group : alike) fold_alike(all, group.second, folds);
  std::ranges::sort(folds, {}, [](const Fold& one) { return one.members[0]; });
  return folds;
}

}  // namespace mstore::cli
