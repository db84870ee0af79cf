#pragma once

#include <memory>
#include <string>

#include "remote/backend.hpp"

namespace mstore::remote::s3 {

/// `prefix` is empty, or ends in a slash. The settings are read when it is first used.
std::shared_ptr<Backend> open_bucket(std::string bucket, std::string prefix);

}  // namespace mstore::remote::s3
