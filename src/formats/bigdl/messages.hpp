#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/input.hpp"

// The parts of BigDL's protobuf messages that an import needs.
namespace mstore::bigdl {

inline constexpr std::size_t deepest_nesting = 64;
/// Layers, attributes, tensors and strings together.
inline constexpr std::size_t most_items = std::size_t{1} << 21;

/// A flat array that tensors view. Only the members that suit its type are set.
struct Storage {
  /// Empty for text, byte strings and quantised values.
  std::optional<DType> dtype;
  Buffer elements;
  std::vector<Value> strings;
  /// A quantised tensor has its values here, its row statistics in `elements`, and a descriptor.
  Stretch bytes;
  std::vector<std::int64_t> descriptor;
};

/// By id. Tensors, modules and storages each have ids of their own.
using Storages = std::map<std::int32_t, Storage>;

struct Tensor {
  /// Its path within its layer.
  std::string slot;
  std::int32_t type = 0;
  Dims shape;
  Dims strides;
  /// In elements, counted from 1.
  std::int64_t offset = 0;
  bool scalar = false;
  bool quantized = false;
  std::int32_t storage = 0;
};

struct Layer {
  /// The user's name, or else the class and its postfix.
  std::string name;
  std::string type;
  std::string version;
  /// The attribute that holds it, if it is not a child.
  std::string slot;
  std::vector<Layer> children;
  std::vector<Layer> held;
  std::vector<Tensor> tensors;
  std::vector<std::string> predecessors;
  /// Each attribute's items as text, by its path within the layer.
  std::map<std::string, std::vector<std::string>> settings;

  /// Set by `collect_tensors`: the flat names of the layer and of its own tensors.
  std::string path;
  std::vector<std::string> tensor_names;

  std::string_view class_name() const { return std::string_view(type).substr(type.rfind('.') + 1); }
};

/// Empty for a type that is no number.
std::optional<DType> dtype_for(std::int32_t type);

bool is_module(Stretch bytes);

/// Also adds to `storages` every one whose data the file holds.
Layer parse_module(const InputFile& input, Storages& storages);

}  // namespace mstore::bigdl
