#pragma once

#include <map>

#include "remote/object.hpp"

namespace mstore::remote {

using ObjectName = std::pair<Kind, Key>;

/// The size of every object under a key of ours. Other keys are never touched.
std::map<ObjectName, std::uint64_t> list_objects(const Call& call, Backend& backend);

}  // namespace mstore::remote
