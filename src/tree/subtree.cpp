#include "tree/subtree.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "base/arithmetic.hpp"
#include "base/globs.hpp"
#include "base/text.hpp"
#include "tree/decoder.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

void for_each_child(const Value& value, const std::function<void(const std::string&, const Value&)>& visit) {
  if (const std::vector<Value>* items = items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) visit(cat(i), (*items)[i]);
  } else if (const Dict* dict = members_of(value)) {
    for (const Member& member : dict->members) visit(key_text(member.key), member.value);
  }
}

/// A state dict's `_metadata` also has a key for the module itself, which becomes "".
Dict members_under(const Dict& dict, std::string_view name, char separator, bool with_itself) {
  const std::string prefix = std::string(name) + separator;
  Dict part;
  part.ordered = dict.ordered;
  for (const Member& member : dict.members) {
    const std::string key = key_text(member.key);
    if (key.starts_with(prefix)) part.append(key.substr(prefix.size()), member.value);
    if (with_itself && key == name) part.append(std::string(), member.value);
  }
  const Dict* modules =
      dict.state_metadata && separator == '.' ? dict.state_metadata->get_if<Dict>() : nullptr;
  if (Dict inner = modules != nullptr ? members_under(*modules, name, separator, true) : Dict();
      inner.find("") != nullptr)
    part.state_metadata = std::make_shared<Value>(std::move(inner));
  return part;
}

void find_parts(const Value& tree, std::string_view name, char separator, std::vector<Value>& found) {
  for_each_child(tree, [&](const std::string& key, const Value& child) {
    if (key == name) {
      if (separator == '/') found.push_back(child);
    } else if (name.starts_with(key) && name[key.size()] == '/') {
      find_parts(child, name.substr(key.size() + 1), separator, found);
    }
  });
  if (const Dict* dict = members_of(tree)) {
    if (Dict part = members_under(*dict, name, separator, false); !part.members.empty())
      found.emplace_back(std::move(part));
  }
}

/// The names that a user could have meant: those beside the first step that is missing.
std::vector<std::string> names_near(const Value& tree, std::string_view name, const std::string& prefix) {
  std::vector<std::string> deeper;
  std::vector<std::string> here;
  for_each_child(tree, [&](const std::string& key, const Value& child) {
    if (name.starts_with(key + "/"))
      deeper = names_near(child, name.substr(key.size() + 1), cat(prefix, key, "/"));
    here.push_back(prefix + key);
  });
  return deeper.empty() ? here : deeper;
}

struct StateDictGuess {
  bool usual_name = false;
  std::uint64_t bytes = 0;
  std::string name;
};

void guess_state_dict(const Value& value, const std::string& prefix, StateDictGuess& best) {
  static constexpr std::array<std::string_view, 6> usual = {"state_dict", "model", "model_state_dict",
                                                            "module",     "net",   "params"};
  for_each_child(value, [&](const std::string& key, const Value& child) {
    if (child.get_if<Dict>() == nullptr && items_of(child) == nullptr) return;
    std::uint64_t bytes = 0;
    for_each_child(child, [&](const std::string&, const Value& leaf) {
      if (const auto* tensor = leaf.get_if<TensorView>()) add_saturating(bytes, tensor->nbytes());
    });
    const bool usual_name = std::ranges::count(usual, key) > 0;
    if (bytes > 0 && child.get_if<Dict>() != nullptr &&
        std::pair(usual_name, bytes) > std::pair(best.usual_name, best.bytes))
      best = {usual_name, bytes, prefix + key};
    guess_state_dict(child, cat(prefix, key, "/"), best);
  });
}

}  // namespace

Subtree::Subtree(const TreeTables& tables, std::string name) : tables_(tables), name_(std::move(name)) {
  if (name_.empty()) return;
  const Value outline = decode_tree(tables, {}, [](std::uint32_t) { return Value(); });
  const auto is_found = [&](char separator) {
    std::vector<Value> found;
    find_parts(outline, name_, separator_ = separator, found);
    if (found.size() > 1)
      throw ConflictError(
          cat(quote(name_), " is ambiguous in ", tables.subject(), ": several paths give that name"));
    return !found.empty();
  };
  if (is_found('/') || is_found('.')) return;
  // As a prefix is written.
  if (const char last = name_.back(); name_.size() > 1 && (last == '/' || last == '.')) {
    name_.pop_back();
    if (is_found(last)) return;
  }
  const std::vector<std::string> near = names_near(outline, name_, "");
  const std::string close = suggestion(name_, near);
  throw NotFoundError(cat(tables.subject(), " has no subtree ", quote(name_),
                          !close.empty() || near.empty() ? close : cat("; it has ", quote_some(near))));
}

Globs Subtree::widen(const Globs& select) const {
  if (name_.empty()) return select;
  const std::string prefix = glob_matching(name_ + separator_);
  if (select.empty())
    return separator_ == '/' ? Globs{glob_matching(name_), prefix + "*"} : Globs{prefix + "*"};
  Globs wide;
  for (const std::string& glob : select) {
    wide.push_back(prefix + glob);
    // A name matches itself.
    wide.push_back(prefix + glob_matching(glob));
  }
  try {
    select_entries(tables_, wide);
  } catch (const NotFoundError&) {
    throw NotFoundError(cat("nothing in the subtree ", quote(name_), " of ", tables_.subject(), " matches ",
                            quote_some(select), "; select by the names within it"));
  }
  return wide;
}

Value Subtree::cut_from(Value tree) const {
  if (name_.empty()) return tree;
  std::vector<Value> found;
  find_parts(tree, name_, separator_, found);
  if (found.empty()) throw NotFoundError(cat("nothing is selected in the subtree ", quote(name_)));
  return std::move(found.front());
}

std::string likeliest_state_dict(const Value& tree) {
  StateDictGuess best;
  guess_state_dict(tree, "", best);
  return best.name;
}

}  // namespace mstore
