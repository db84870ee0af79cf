#pragma once

#include <memory>
#include <span>
#include <string>

#include "model/source.hpp"
#include "os/file.hpp"

// A `.mstore` file: one segment and one manifest in one piece.
namespace mstore {

/// Returns the model's id.
Digest write_model_file(const std::string& path, const Description& description,
                        std::span<const StorageData> storages, bool durable);

std::shared_ptr<Source> open_model_file(os::File file, Mode mode);

}  // namespace mstore
