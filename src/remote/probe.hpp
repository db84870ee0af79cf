#pragma once

#include <string>
#include <vector>

#include "remote/object.hpp"

namespace mstore::remote {

/// Throws `UnsupportedError` unless the server refuses a second create and a wrong tag, and takes the right
/// one. Returns the keys that it wrote, for `remove_probes`.
std::vector<std::string> probe_conditional_writes(const Call& call, Backend& backend, Stamp floor);
void remove_probes(const Call& call, Backend& backend, const std::vector<std::string>& keys);

}  // namespace mstore::remote
