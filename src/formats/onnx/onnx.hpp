#pragma once

#include <span>

#include "formats/io/input.hpp"
#include "formats/io/output.hpp"

// An ONNX model is held as a flat dict of tensors and an attached skeleton: the ModelProto, with each of
// those tensors marked as external data whose location is its name in the dict.
namespace mstore::onnx {

inline constexpr std::string_view skeleton_name = "model.onnx";

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);

/// Whether `bytes` is a model that marks some tensor as external, and gives no offset or length for any.
bool is_skeleton(std::string_view bytes);

/// Puts `tensors` back into `skeleton`, and returns every path written.
std::vector<std::string> write_skeleton(const std::string& path, std::string_view skeleton,
                                        std::span<const NamedTensor> tensors, const Dict& metadata);
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::onnx
