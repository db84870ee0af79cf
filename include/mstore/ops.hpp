#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "mstore/export.hpp"

// The process's custom operators. Only `register_operator` and `unregister` change them. Every function
// is thread-safe, and none holds a lock while a factory or a destructor runs.
namespace mstore::ops {

/// What one Custom node takes and gives. Its inputs are its arguments, then its auxiliary states.
class MSTORE_API Operator {
 public:
  virtual ~Operator() = default;
  virtual std::vector<std::string> list_arguments() const = 0;
  virtual std::vector<std::string> list_outputs() const = 0;
  virtual std::vector<std::string> list_auxiliary_states() const { return {}; }
};

/// A node's attributes, without `op_type`.
using Attributes = std::map<std::string, std::string>;
/// Makes a new instance at each call. It lives as long as any instance that it made.
using Factory = std::function<std::unique_ptr<Operator>(const Attributes&)>;

/// Throws `ConflictError` if the name is taken, unless `replace` is set.
MSTORE_API void register_operator(const std::string& name, Factory factory, bool replace = false);
/// Throws `NotFoundError`. Instances that exist are unaffected.
MSTORE_API void unregister(const std::string& name);
/// Sorted.
MSTORE_API std::vector<std::string> names();

}  // namespace mstore::ops
