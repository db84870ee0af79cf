#pragma once

#include "remote/backend.hpp"

namespace mstore::remote {

/// A file for each object. Hosts that share one need working `flock`s.
std::shared_ptr<Backend> open_folder(const std::string& absolute_path);

}  // namespace mstore::remote
