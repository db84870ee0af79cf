#pragma once

#include <span>

#include "formats/io/input.hpp"
#include "formats/io/output.hpp"

namespace mstore::safetensors {

/// Such as "BF16". Empty if the format lacks the type.
std::string_view spelling_of(DType dtype);

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);

/// Metadata that is not a string is written as JSON text, with a warning.
void write_tensors(const std::string& path, std::span<const NamedTensor> tensors, const Dict& metadata);
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::safetensors
