#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "mstore/record.hpp"

// How a record is made of a dict and its `state_metadata`, the head. schema/conventions.md specifies it.
namespace mstore {

/// The first key of a head.
inline constexpr std::string_view record_mark = "mstore.record";

/// A record's parts, in place. Copying them at each level of a tree would multiply its memory by its depth.
struct RecordView {
  enum class Members : std::uint8_t { items, pairs, state };

  std::string_view type;
  Record::Form form = Record::Form::object;
  std::span<const Value> args;
  /// Null if it is None, or the members.
  const Value* state = nullptr;
  Members members_are = Members::pairs;
  std::vector<const Member*> members;
  /// For each member, the key that its label stands for, or null if it is under its own.
  std::vector<const Value*> keys;
};

/// Null if the dict is no record.
const std::string* record_type(const Dict& dict);
std::optional<RecordView> view_record(const Dict& dict);
std::optional<Record> as_record(const Dict& dict);
/// Whether it is a record of one of Python's kinds of dict, which a language with only one may treat as that.
bool is_dict_record(const Dict& dict);
/// Whether it is no record, or one of a dict whose members are all under their own keys.
bool is_keyed_plainly(const Dict& dict);

std::string_view form_name(Record::Form form);
std::optional<Record::Form> form_named(std::string_view name);

/// How a key shows in flat names, unless that is long or another key shows so too.
std::string key_label(const Value& key);
/// A dict as it is if its keys allow that, and otherwise as a record. `metadata` is its `_metadata`.
Dict dict_of(std::vector<std::pair<Value, Value>> pairs, bool ordered, std::optional<Value> metadata = {});
/// Sets a state dict's `_metadata`, so that it is not taken for a head even if it looks like one.
void set_state_metadata(Dict& dict, Value metadata);
/// Undoes that, for a dict that is no record. Null if it has none.
const Value* state_metadata_of(const Dict& dict);

enum class RecordSearch : std::uint8_t { members, members_and_heads };
/// Visits records with their flat names, the outer before the inner.
void for_each_record(const Value& tree, RecordSearch search,
                     const std::function<void(const std::string&, const Dict&)>& visit);

}  // namespace mstore
