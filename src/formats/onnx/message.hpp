#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/io/stretch.hpp"
#include "mstore/tensor.hpp"

// Rewriting a ModelProto's tensors. Every other field, known or not, is copied as it stands.
namespace mstore::onnx {

namespace model_field {
inline constexpr std::uint32_t ir_version = 1, graph = 7, opset_import = 8, metadata_props = 14;
}
namespace graph_field {
inline constexpr std::uint32_t node = 1, name = 2, initializer = 5;
}

struct Field {
  std::uint32_t tag = 0;
  bool is_varint = false;
  bool is_delimited = false;
  /// A varint's value.
  std::uint64_t number = 0;
  /// The encoded value, less any length.
  Stretch payload;
  /// With its key.
  Stretch whole;
};

void for_each_field(Stretch message, const std::function<void(const Field&)>& visit);
/// The key and value of a StringStringEntryProto.
std::pair<std::string, std::string> read_entry(Stretch message);

/// A message being written. Its tensors are only referred to, so that they can be streamed out.
struct Message {
  std::uint64_t size() const { return text.size() + tensor_bytes; }
  void add_number(std::uint32_t tag, std::uint64_t number);
  void add_bytes(std::uint32_t tag, std::string_view bytes);
  void add_entry(std::uint32_t tag, std::string_view key, std::string_view value);
  void add_tensor(std::uint32_t tag, const TensorView& tensor);
  void add_message(std::uint32_t tag, Message inner);

  std::string text;
  /// Each with the position in `text` where its bytes belong.
  std::vector<std::pair<std::size_t, TensorView>> tensors;
  std::uint64_t tensor_bytes = 0;
};

struct TensorPlace {
  /// What the graph knows the tensor by, unless that is its own name.
  std::string name;
  /// Whether it is an initializer of the main graph.
  bool top = false;
};

using TensorRewrite = std::function<Message(Stretch tensor, const TensorPlace& place)>;

/// Replaces every TensorProto, in subgraphs, attributes, functions and training graphs too.
Message rewrite_tensors(Stretch model, const TensorRewrite& rewrite);

}  // namespace mstore::onnx
