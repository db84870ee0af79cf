#pragma once

#include "formats/io/input.hpp"

// A model as a folder of weights and other files, such as a Hugging Face snapshot.
namespace mstore {

/// Takes one weight set from each folder and attaches the files that are not copies of it.
/// `select` and `options.exclude` pick files by their relative paths. If `options.subtree` is a subfolder
/// with weights, only that is read, under its usual names.
Contents read_folder(const std::string& root, const Globs& select, const ImportOptions& options,
                     Inputs& inputs);

enum class FolderWeights : std::uint8_t {
  /// ONNX and GGUF stay so, and the rest become safetensors.
  as_imported,
  safetensors,
};

/// Writes the shards and folders that the model came from, into a new or empty folder.
std::vector<std::string> write_folder(const Model& model, const std::string& root, FolderWeights weights);

}  // namespace mstore
