#pragma once

#include <functional>
#include <string>
#include <vector>

#include "mstore/value.hpp"

// Flat names: paths through a tree, joined with '/'.
namespace mstore {

std::string key_text(const Key& key);

/// A list's or a tuple's items; otherwise null.
const std::vector<Value>* items_of(const Value& value);
/// A dict, or a composite's parts; otherwise null.
const Dict* members_of(const Value& value);

/// Visits everything but containers, in order. A composite's parts are leaves.
void for_each_leaf(const Value& tree, const std::function<void(const std::string&, const Value&)>& visit);
void for_each_leaf(Value& tree, const std::function<void(const std::string&, Value&)>& visit);

/// Whether a name stays inside the folder that it is joined to.
bool is_safe_relative_path(const std::string& name);

}  // namespace mstore
