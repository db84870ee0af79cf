#pragma once

#include "formats/torch/pickle.hpp"

// Checked access to the parts of a recorded call.
namespace mstore::torch {

inline const PickleNode& of_kind(const PickleNode& node, PickleNode::Kind kind, std::string_view what) {
  if (node.kind != kind) throw Malformed("its pickle has something else in place of ", what);
  return node;
}

inline const std::vector<PickleNode*>& sequence_of(const PickleNode& node) {
  if (node.kind == PickleNode::Kind::list) return node.items;
  return of_kind(node, PickleNode::Kind::tuple, "a tuple").items;
}

inline const PickleNode& item_of(const PickleNode& sequence, std::size_t index) {
  if (index >= sequence_of(sequence).size()) throw Malformed("its pickle has a tuple with too few items");
  return *sequence.items[index];
}

inline std::int64_t integer_of(const PickleNode& node) {
  if (node.kind == PickleNode::Kind::boolean) return node.number;
  return of_kind(node, PickleNode::Kind::integer, "an integer").number;
}

inline std::string_view string_of(const PickleNode& node) {
  if (node.kind == PickleNode::Kind::text_or_bytes) return node.text;
  return of_kind(node, PickleNode::Kind::text, "a string").text;
}

inline bool is_call(const PickleNode& node, std::string_view name) {
  return node.kind == PickleNode::Kind::call && node.text == name;
}

inline const PickleNode& argument(const PickleNode& call, std::size_t index) {
  return item_of(*call.arguments, index);
}

inline std::size_t argument_count(const PickleNode& call) {
  return sequence_of(*call.arguments).size();
}

inline Dims dims_of(const PickleNode& node) {
  Dims dims;
  for (const PickleNode* item : sequence_of(is_call(node, "torch.Size") ? item_of(*node.arguments, 0) : node))
    dims.push_back(integer_of(*item));
  return dims;
}

}  // namespace mstore::torch
