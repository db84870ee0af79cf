#pragma once

#include "remote/client.hpp"
#include "store/snapshot.hpp"

namespace mstore {

/// Pulls a version into a store of its own in `folder`, opens it and deletes the store, so that its disk
/// space goes with the result. What a kill leaves in the folder serves the next call.
Snapshot pull_scratch_copy(const net::Call& call, remote::Client& client, const Ref& ref,
                           const std::string& folder);

}  // namespace mstore
