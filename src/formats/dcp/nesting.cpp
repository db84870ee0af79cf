#include "formats/dcp/nesting.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "formats/io/refusal.hpp"

namespace mstore::dcp {

void Nesting::add(const std::string& name, const std::vector<Key>& path, Value leaf) {
  const auto refuse = [&] { throw Malformed("the path of ", quote(name), " clashes with another"); };
  std::size_t at = 0;
  for (const Key& key : path) {
    std::map<Key, std::size_t>& children = nodes_[at].children;
    const auto* index = std::get_if<std::int64_t>(&key);
    if (index != nullptr && *index < 0) throw Malformed("the path of ", quote(name), " has a negative index");
    if (nodes_[at].is_leaf || (!children.empty() && children.begin()->first.index() != key.index())) refuse();
    at = children.try_emplace(key, nodes_.size()).first->second;
    if (at == nodes_.size()) nodes_.emplace_back();
  }
  if (nodes_[at].is_leaf || !nodes_[at].children.empty()) refuse();
  nodes_[at] = {.is_leaf = true, .leaf = std::move(leaf)};
}

Value Nesting::value_of(std::size_t index) {
  constexpr std::uint64_t most_holes = 1 << 16;
  Node& node = nodes_[index];
  if (node.is_leaf) return std::move(node.leaf);
  if (!node.children.empty() && std::holds_alternative<std::int64_t>(node.children.begin()->first)) {
    const auto length = static_cast<std::uint64_t>(std::get<std::int64_t>(node.children.rbegin()->first)) + 1;
    add_saturating(holes_, length - node.children.size());
    if (holes_ > most_holes)
      throw Unholdable("its lists pass the limit of ", most_holes, " items that were not saved");
    List list{std::vector<Value>(length)};
    for (const auto& [key, child] : node.children)
      list.items[static_cast<std::size_t>(std::get<std::int64_t>(key))] = value_of(child);
    return list;
  }
  std::vector<std::pair<Key, std::size_t>> members(node.children.begin(), node.children.end());
  std::ranges::sort(members, {}, &std::pair<Key, std::size_t>::second);
  Dict dict;
  for (auto& [key, child] : members) dict.append(std::move(key), value_of(child));
  return dict;
}

}  // namespace mstore::dcp
