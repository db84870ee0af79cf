#pragma once

#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "formats/torch/arguments.hpp"
#include "formats/torch/rebuild.hpp"
#include "mstore/record.hpp"

namespace mstore::torch {

/// Turns a pickle's graph into a tree. Each group of its members is defined in the file named above it.
class Rebuilder {
 public:
  Rebuilder(const Pickle& pickle, const Storages& storages, ScriptClasses* script, Shortfall& shortfall);

  Value run();

 private:
  using Kind = PickleNode::Kind;
  using NodePairs = std::vector<std::pair<const PickleNode*, const PickleNode*>>;
  using Pairs = std::vector<std::pair<Value, Value>>;
  /// Empty if the call is to be a record after all.
  using Made = std::optional<Value>;

  struct Handler {
    Made (Rebuilder::*make)(const PickleNode& call);
    /// It gives a tensor, which keeps every name that it has, however much else is repeated.
    bool is_tensor = false;
  };

  /// A module's parts, by their dotted names.
  struct ModuleParts {
    Dict state_dict;
    Dict attributes;
  };

  /// One module's own members.
  struct ModuleMembers {
    NodePairs tensors;
    NodePairs modules;
    NodePairs attributes;
    /// Those that `state_dict` would call last.
    std::vector<const PickleNode*> hooks;
  };

  static constexpr std::uint64_t bytes_per_value = 128;

  // rebuild.cpp
  static const std::map<std::string_view, Handler>& handlers();
  Value build(const PickleNode& node);
  /// As `build`, for a part that a mere reference cannot stand for.
  Value expand(const PickleNode& node);
  template <typename T>
  T build_as(const PickleNode& node, std::string_view what) {
    Value value = expand(node);
    if (value.get_if<T>() == nullptr)
      throw Malformed("its pickle has a ", value.type_name(), " in place of ", what);
    return std::move(value.as<T>());
  }
  void enter(const PickleNode& node);
  void leave();
  bool is_open(const PickleNode& node) const;
  bool is_repeated_too_often(const PickleNode& node) const;
  void spend(std::uint64_t values);
  Value convert(const PickleNode& node);
  Value convert_call(const PickleNode& call);
  std::vector<Value> build_items(const std::vector<PickleNode*>& nodes);
  NodePairs entries_of(const PickleNode& mapping);
  Pairs build_pairs(const NodePairs& entries);
  Value record(Record made);
  Value name_record(std::string_view global);
  Value call_record(const PickleNode& call);
  Value cycle_record(const PickleNode& target);
  Value text(std::string bytes);
  Made first_argument(const PickleNode& call);
  Made collection(const PickleNode& call);
  Made counter(const PickleNode& call);
  Made ordered_dict(const PickleNode& call);
  Made bytes(const PickleNode& call);
  Made encoded(const PickleNode& call);

  // tensors.cpp
  static bool is_tensor_class(std::string_view global);
  static Made constant(std::string_view global);
  Value bare_storage(const StorageId& id);
  TensorView strided(const PickleNode& arguments, std::optional<DType> dtype, Conversion conversion);
  template <typename T>
  TensorView per_channel(const PickleNode& node);
  Made layout(const PickleNode& call);
  Made dense(const PickleNode& call);
  Made tensor_object(const PickleNode& call);
  Made parameter(const PickleNode& call);
  Made tensor_with_attributes(const PickleNode& call);
  Made from_device(const PickleNode& call);
  Made sparse(const PickleNode& call);
  Made nested(const PickleNode& call);
  Made quantized(const PickleNode& call);

  // numpy_values.cpp
  Buffer numpy_data(const PickleNode& node);
  Made numpy_dtype(const PickleNode& call);
  Made numpy_scalar(const PickleNode& call);
  Made numpy_array(const PickleNode& call);

  // modules.cpp
  std::optional<ModuleMembers> module_members(const PickleNode& call);
  std::optional<ModuleMembers> script_members(const PickleNode& call);
  /// `saved_prefix` is what `prefix` is in the state dict.
  void add_module(const ModuleMembers& members, const std::string& prefix, const std::string& saved_prefix,
                  ModuleParts& parts);
  Made module(const PickleNode& call);

  const Pickle& pickle_;
  const Storages& storages_;
  ScriptClasses* script_;
  Shortfall& shortfall_;
  /// A pickle can repeat a shared value without end. Past this many values, it is no longer written out.
  std::uint64_t budget_;
  std::uint64_t spent_ = 0;
  /// From the root down to what is being built.
  std::vector<const PickleNode*> path_;
  /// Every node that has been entered, and whether it is still on the path.
  std::unordered_map<const PickleNode*, bool> entered_;
  std::set<std::string, std::less<>> recorded_types_;
  /// By their arguments, with the state that each was made from.
  std::unordered_map<const PickleNode*, std::pair<const PickleNode*, TensorView>> arrays_;
};

}  // namespace mstore::torch
