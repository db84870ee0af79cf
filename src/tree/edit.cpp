#include "tree/edit.hpp"

#include <map>
#include <memory>
#include <unordered_map>

#include "base/text.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

struct Edit {
  /// Null for a removal.
  const Value* value = nullptr;
  unsigned uses = 0;
};

class TreeEditor {
 public:
  explicit TreeEditor(const std::string& origin) : origin_(origin) {}

  void plan(const std::string& name, const Value* value) {
    const auto [known, fresh] = edits_.try_emplace(name, Edit{value});
    if (!fresh && known->second.value != value)
      throw ArgumentError(cat(quote(name), " is given twice, or both given and deleted"));
  }

  bool was_found(const std::string& name) const { return edits_.at(name).uses > 0; }

  void apply(Value& tree) {
    if (tree.get_if<TensorView>() != nullptr) visit(tree, "");
    descend(tree, "");
    if (successors_.empty()) return;
    for_each_leaf(tree, [&](const std::string&, Value& leaf) {
      const auto* tensor = leaf.get_if<TensorView>();
      if (tensor != nullptr && successors_.contains(tensor->reader().get()))
        leaf = *successors_.at(tensor->reader().get());
    });
  }

 private:
  /// True if it is to be removed.
  bool visit(Value& value, const std::string& name) {
    const auto found = edits_.find(name);
    if (found == edits_.end()) {
      descend(value, name + "/");
      return false;
    }
    Edit& edit = found->second;
    if (++edit.uses > 1)
      throw ConflictError(
          cat(quote(name), " is ambiguous in ", quote(origin_), ": several paths give that name"));
    if (const auto* old = value.get_if<TensorView>();
        old != nullptr && edit.value != nullptr && edit.value->get_if<TensorView>() != nullptr) {
      successors_.emplace(old->reader().get(), edit.value);
    }
    value = edit.value != nullptr ? *edit.value : Value();
    return edit.value == nullptr;
  }

  void descend(Value& value, const std::string& prefix) {
    if (auto* items = const_cast<std::vector<Value>*>(items_of(value))) {
      // A removed item leaves None, so that the others keep their names.
      for (std::size_t i = 0; i < items->size(); ++i) visit((*items)[i], cat(prefix, i));
    } else if (auto* dict = const_cast<Dict*>(members_of(value))) {
      std::vector<Member> kept;
      kept.reserve(dict->members.size());
      for (Member& member : dict->members) {
        if (!visit(member.value, prefix + key_text(member.key))) kept.push_back(std::move(member));
      }
      dict->members = std::move(kept);
    }
  }

  const std::string& origin_;
  std::unordered_map<std::string, Edit> edits_;
  std::unordered_map<const ByteReader*, const Value*> successors_;
};

/// Adds names to one container and to those in it, and remembers where their keys are.
class Inserter {
 public:
  /// Adds to the deepest dict that the name's path leads to. False if it leads to none.
  bool insert(Value& container, std::string_view name, const Value& value) {
    auto* items = const_cast<std::vector<Value>*>(items_of(container));
    auto* dict = container.get_if<Dict>();
    if (items == nullptr && dict == nullptr) return false;
    const auto child = [&](std::size_t i) -> Value& {
      return dict != nullptr ? dict->members[i].value : (*items)[i];
    };
    for (const std::size_t size = dict != nullptr ? dict->members.size() : items->size(); seen_ < size;
         ++seen_) {
      if (items_of(child(seen_)) != nullptr || child(seen_).get_if<Dict>() != nullptr)
        containers_.emplace(dict != nullptr ? key_text(dict->members[seen_].key) : cat(seen_), seen_);
    }
    for (const auto& [position, rest] : ways_down(name)) {
      std::unique_ptr<Inserter>& below = below_[position];
      if (!below) below = std::make_unique<Inserter>();
      if (below->insert(child(position), rest, value)) return true;
    }
    if (dict != nullptr) dict->append(std::string(name), value);
    return dict != nullptr;
  }

 private:
  /// What is left of the name under each container whose key begins it. A key may itself hold slashes.
  std::map<std::size_t, std::string_view> ways_down(std::string_view name) const {
    std::map<std::size_t, std::string_view> ways;
    for (std::size_t slash = name.find('/'); slash != std::string_view::npos;
         slash = name.find('/', slash + 1)) {
      const auto [first, last] = containers_.equal_range(name.substr(0, slash));
      for (auto found = first; found != last; ++found) ways.emplace(found->second, name.substr(slash + 1));
    }
    return ways;
  }

  /// The positions, by key, of the containers among the first `seen_` members or items.
  std::multimap<std::string, std::size_t, std::less<>> containers_;
  std::size_t seen_ = 0;
  std::map<std::size_t, std::unique_ptr<Inserter>> below_;
};

}  // namespace

void edit_tree(Value& tree, const Dict& assignments, const std::vector<std::string>& removals,
               const std::string& origin) {
  TreeEditor editor(origin);
  for (const Member& member : assignments.members) editor.plan(key_text(member.key), &member.value);
  for (const std::string& name : removals) editor.plan(name, nullptr);
  editor.apply(tree);
  for (const std::string& name : removals) {
    if (!editor.was_found(name))
      throw NotFoundError(cat("cannot delete ", quote(name), ": ", quote(origin), " has no such name"));
  }
  Inserter inserter;
  for (const Member& member : assignments.members) {
    const std::string name = key_text(member.key);
    if (!editor.was_found(name) && !inserter.insert(tree, name, member.value)) {
      throw ArgumentError(
          cat("cannot add ", quote(name), " to ", quote(origin), ": its path leads to no dict"));
    }
  }
}

void set_members(Dict& dict, const Dict& changes) {
  std::unordered_map<Key, std::size_t> positions;
  for (std::size_t i = 0; i < dict.members.size(); ++i) positions.emplace(dict.members[i].key, i);
  for (const Member& change : changes.members) {
    if (const auto [found, fresh] = positions.emplace(change.key, dict.members.size()); fresh) {
      dict.members.push_back(change);
    } else {
      dict.members[found->second].value = change.value;
    }
  }
}

}  // namespace mstore
