#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/gguf/tensor_types.hpp"
#include "model/description.hpp"
#include "mstore/value.hpp"

// The blocks of quantised tensors.
namespace mstore::gguf {

/// Null unless the composite names a type that comes in blocks.
const TensorType* block_type_of(const Composite& quantized);

/// Blocks of a big-endian file, as a little-endian one holds them. Empty if their layout is not agreed on.
std::optional<TensorView> swapped_blocks(const TensorView& blocks, const TensorType& type);

/// What a tensor of blocks stands for.
struct Quantized {
  std::string type;
  Dims shape;
};

/// By the flat name of the blocks.
std::map<std::string, Quantized> quantized_tensors(const Description& model);

}  // namespace mstore::gguf
