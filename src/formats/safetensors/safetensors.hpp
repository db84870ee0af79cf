#pragma once

#include <span>

#include "formats/io/input.hpp"
#include "formats/io/output.hpp"

namespace mstore::safetensors {

/// Such as "BF16". Empty if the format lacks the type.
std::string_view spelling_of(DType dtype);

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);
/// For a file in which it follows other bytes.
Contents read_from(const InputFile& input, std::uint64_t start);
/// Even an empty `__metadata__` counts.
bool has_metadata(const InputFile& input);
/// The tensors of a whole file in memory, each copied.
Value decode(std::string_view bytes);

/// Metadata that is not a string is written as JSON text, with a warning. `has_metadata` writes it even if it
/// is empty.
void write_tensors(const std::string& path, std::span<const NamedTensor> tensors, const Dict& metadata,
                   bool has_metadata = false);
/// As `write_tensors`, into memory.
std::string encode(std::span<const NamedTensor> tensors, const Dict& metadata, bool has_metadata);
std::vector<std::string> write(const Model& model, const std::string& path);

}  // namespace mstore::safetensors
