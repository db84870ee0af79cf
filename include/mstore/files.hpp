#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "mstore/model.hpp"

// Models as single files and folders. Every function is thread-safe.
namespace mstore {

/// Writes a `.mstore` file and returns its id. The file appears whole or not at all, and views of an
/// older file at `path` keep their values. With `durable`, it also survives a power cut.
MSTORE_API std::string save_file(const Value& tree, const std::filesystem::path& path,
                                 const Attachments& attachments = {}, bool durable = true);

/// Opens a file, a shard index or a folder, in any supported format; the content decides which.
MSTORE_API Model open_file(const std::filesystem::path& path, const OpenOptions& options = {});

/// `open_file` and `Model::tree` in one call. `verify` reads only what is selected.
MSTORE_API Value load_file(const std::filesystem::path& path, const OpenOptions& options = {},
                           const Globs& select = {}, const std::string& subtree = "");

/// Writes `model` in `format`, or in the one that the destination's name implies, and returns every path
/// written. What the format cannot hold is an error or a warning to the `Monitor`. `subtree` is as for
/// `ImportOptions`.
MSTORE_API std::vector<std::filesystem::path> export_model(const Model& model,
                                                           const std::filesystem::path& destination,
                                                           const std::string& format = "",
                                                           const std::string& subtree = "");

/// `open_file` and `export_model` in one call. `select` picks files of a folder.
MSTORE_API std::vector<std::filesystem::path> convert(const std::filesystem::path& source,
                                                      const std::filesystem::path& destination,
                                                      const std::string& format = "",
                                                      const Globs& select = {},
                                                      const ImportOptions& taking = {});

/// As `convert`, with `quantize` applied to each tensor of 16-bit or wider floats that has two or more
/// dimensions. A matrix with NaN or an infinity is an `UnsupportedError`, before anything is written.
MSTORE_API QuantizeReport convert_quantized(const std::filesystem::path& source,
                                            const std::filesystem::path& destination,
                                            const std::string& format = "", const Globs& select = {},
                                            const ImportOptions& taking = {});

}  // namespace mstore
