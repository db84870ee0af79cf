#pragma once

#include <string>

#include "formats/io/input.hpp"

namespace mstore::dcp {

/// Opens one of a checkpoint's files, of which there may be more than a process may have open.
const InputFile& open_part(const std::string& path, Inputs& inputs);

}  // namespace mstore::dcp
