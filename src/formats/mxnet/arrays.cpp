#include "formats/mxnet/arrays.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "formats/io/json.hpp"
#include "formats/mxnet/sparse.hpp"
#include "tree/names.hpp"

namespace mstore::mxnet {
namespace {

bool is_array(const Value& value) {
  return value.is_none() || value.get_if<TensorView>() != nullptr || is_sparse(value);
}

}  // namespace

ArrayList arrays_of(const Model& model) {
  Value tree = model.tree();
  ArrayList list;
  if (is_array(tree)) tree = List{{tree}};
  if (const auto* items = items_of(tree); items != nullptr && std::ranges::all_of(*items, is_array)) {
    list.named = false;
    for (const Value& item : *items) list.arrays.push_back({cat(list.arrays.size()), item});
    return list;
  }
  // Sparse arrays and placeholders are whole to MXNet, so a tensor stands in while the rest is flattened.
  std::unordered_map<std::string, Value> set_aside;
  if (auto* dict = tree.get_if<Dict>()) {
    for (Member& member : dict->members) {
      if (member.value.is_none() || is_sparse(member.value))
        set_aside[key_text(member.key)] = std::exchange(member.value, TensorView::zeros(DType::uint8, {0}));
    }
  }
  for (NamedTensor& named : flatten_for("mxnet", tree)) {
    const auto found = set_aside.find(named.name);
    list.arrays.push_back({named.name, found != set_aside.end() ? found->second : std::move(named.tensor)});
  }
  return list;
}

std::string tie_of(const Model& model, const Array& array) {
  const auto first_name = [&](const std::string& name) {
    return json_string(model.info(name).tied_to.value_or(name));
  };
  const auto* sparse = array.value.get_if<Composite>();
  if (sparse == nullptr) return first_name(array.name);
  std::string tie = sparse->kind + to_json(sparse->attrs);
  for (const Member& part : sparse->parts.members)
    tie += first_name(cat(array.name, "/", key_text(part.key)));
  return tie;
}

}  // namespace mstore::mxnet
