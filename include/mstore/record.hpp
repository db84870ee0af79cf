#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "mstore/value.hpp"

namespace mstore {

/// A Python object as inert data: a set, a path, a dataclass, or whatever a pickle names.
///
/// In a tree it is a `Dict` whose `state_metadata` marks it, and whose members are its items, its pairs or
/// its state. So `tree["config"]["lr"]`, flat names and `select` reach into it as into any dict.
struct Record {
  enum class Form : std::uint8_t {
    /// An instance that is made without calling its class.
    object,
    /// What calling `type` with `args` would give.
    call,
    /// The class or function itself.
    name,
    /// A torch module. `state` is its state dict, and `args[0]` a dict of its other attributes.
    module,
  };

  /// The module and the name, as in "argparse.Namespace".
  std::string type;
  std::vector<Value> args;
  /// Most often a dict of attributes.
  Value state;
  Form form = Form::object;
  /// What it holds, if it is like a list or a set.
  std::vector<Value> items;
  /// What it holds, if it is like a dict. Any value may be a key.
  std::vector<std::pair<Value, Value>> pairs;
};

/// Throws `ArgumentError` if it has both items and pairs.
MSTORE_API Dict record_value(Record record);
/// Empty if the value is no record.
MSTORE_API std::optional<Record> as_record(const Value& value);

}  // namespace mstore
