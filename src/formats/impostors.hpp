#pragma once

#include <optional>
#include <string>

#include "formats/io/stretch.hpp"

// What people most often have in place of a model. Each answer is a cause and a way out.
namespace mstore {

/// What is left where a model failed to arrive.
std::optional<std::string> failed_download(Stretch bytes);

/// What mstore's trainers leave where their library expects a checkpoint.
std::optional<std::string> pointer_to_version(Stretch bytes);

/// A sound file of a kind that mstore does not read.
std::optional<std::string> other_kind_of_file(Stretch bytes);

}  // namespace mstore
