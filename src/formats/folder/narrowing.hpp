#pragma once

#include <map>
#include <string>
#include <vector>

#include "mstore/value.hpp"

namespace mstore {

/// What is left of a model's folder when only `subtree` is kept: the subfolder that holds it becomes the top.
/// Rewrites `metadata` for that, and gives the attached files that stay, as new name and former name.
std::map<std::string, std::string> narrow_folder(const std::string& subtree, Dict& metadata,
                                                 const std::vector<std::string>& files);

}  // namespace mstore
