#pragma once

#include <memory>

#include "model/source.hpp"
#include "remote/client.hpp"

namespace mstore::remote {

/// A version of a remote as a model, which fetches each chunk into memory when it is first needed.
std::shared_ptr<Source> open_remote_source(const Call& call, std::shared_ptr<Client> client,
                                           const Located& located, Mode mode);

}  // namespace mstore::remote
