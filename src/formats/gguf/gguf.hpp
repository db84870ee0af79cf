#pragma once

#include "formats/io/input.hpp"

/// llama.cpp's format. A block-quantised tensor is a composite whose one part holds its rows as bytes.
namespace mstore::gguf {

inline constexpr std::string_view magic = "GGUF";
inline constexpr std::string_view quantized_kind = "gguf.quantized";
/// Of a tensor whose type mstore does not know, or cannot bring into little-endian order.
inline constexpr std::string_view opaque_kind = "gguf.opaque";

bool recognise(Stretch bytes);
/// Any part of a split model gives the whole.
Contents read(const InputFile& input, Inputs& inputs);
void write_tree(const std::string& path, Value tree, const Dict& metadata);
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::gguf
