#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/byte_cursor.hpp"
#include "mstore/limits.hpp"

// A pickle as inert data: a call is recorded, never made.
namespace mstore::torch {

struct PickleNode {
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    big_integer,
    real,
    text,
    bytes,
    /// Python 2's str, which may be either.
    text_or_bytes,
    tuple,
    list,
    set,
    frozenset,
    dict,
    /// `text` is its dotted name.
    global,
    /// `text` names the global that is called.
    call,
    /// Something kept outside the pickle, which `arguments` identifies.
    persistent,
  };

  Kind kind = Kind::none;
  /// A call that makes an instance without calling its class.
  bool is_new = false;
  /// `items` are keys and values.
  bool is_keyed = false;
  /// For a real, its bits.
  std::int64_t number = 0;
  std::string_view text;
  /// A sequence's items, or keys and values in turn.
  std::vector<PickleNode*> items;
  const PickleNode* arguments = nullptr;
  /// What `__setstate__` would be given.
  const PickleNode* state = nullptr;
  /// In protocol 1, the dict or the list that an instance of a subclass starts as.
  const PickleNode* base = nullptr;
};

struct OpcodeLimit {
  std::size_t most = limits::tree_nodes;
  std::string_view advice = "save large data as tensors";
};

/// Nodes may be shared, and may form cycles. They view the bytes that were parsed.
class Pickle {
 public:
  /// Reads one pickle of protocol 1 to 5, and leaves the cursor after it.
  explicit Pickle(ByteCursor& cursor, const OpcodeLimit& limit = {});
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleNode& root() const { return *root_; }
  /// All of them, whether or not the root reaches them.
  const std::deque<PickleNode>& nodes() const { return nodes_; }
  const std::set<std::string>& global_names() const { return global_names_; }
  std::uint64_t size() const { return size_; }

 private:
  friend class PickleMachine;

  std::deque<PickleNode> nodes_;
  std::set<std::string> global_names_;
  /// The bytes of integers that were written in decimal.
  std::deque<std::string> integers_;
  const PickleNode* root_ = nullptr;
  std::uint64_t size_ = 0;
};

}  // namespace mstore::torch
