#include "tree/names.hpp"

#include "base/text.hpp"

namespace mstore {
namespace {

void visit_leaves(const Value& value, const std::string& name, bool root,
                  const std::function<void(const std::string&, const Value&)>& visit) {
  const std::string prefix = root ? "" : name + "/";
  if (const std::vector<Value>* items = items_of(value)) {
    for (std::size_t i = 0; i < items->size(); ++i) visit_leaves((*items)[i], cat(prefix, i), false, visit);
  } else if (const Dict* dict = members_of(value)) {
    for (const Member& member : dict->members)
      visit_leaves(member.value, prefix + key_text(member.key), false, visit);
  } else {
    visit(name, value);
  }
}

}  // namespace

std::string key_text(const Key& key) {
  return std::visit([](const auto& held) { return cat(held); }, key);
}

const std::vector<Value>* items_of(const Value& value) {
  if (const auto* list = value.get_if<List>()) return &list->items;
  if (const auto* tuple = value.get_if<Tuple>()) return &tuple->items;
  return nullptr;
}

const Dict* members_of(const Value& value) {
  if (const auto* composite = value.get_if<Composite>()) return &composite->parts;
  return value.get_if<Dict>();
}

void for_each_leaf(const Value& tree, const std::function<void(const std::string&, const Value&)>& visit) {
  visit_leaves(tree, "", true, visit);
}

void for_each_leaf(Value& tree, const std::function<void(const std::string&, Value&)>& visit) {
  visit_leaves(tree, "", true,
               [&](const std::string& name, const Value& leaf) { visit(name, const_cast<Value&>(leaf)); });
}

bool is_safe_relative_path(const std::string& name) {
  const std::string enclosed = cat("/", name, "/");
  for (const char* part : {"//", "/./", "/../"}) {
    if (enclosed.find(part) != std::string::npos) return false;
  }
  return name.find('\0') == std::string::npos;
}

}  // namespace mstore
