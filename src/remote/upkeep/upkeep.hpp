#pragma once

#include <optional>
#include <string>

#include "mstore/remote.hpp"
#include "remote/client.hpp"

// As the calls of `Remote`.
namespace mstore::remote {

GcReport collect_garbage(const Call& call, Client& client, const RemoteGcOptions& options);
RemoteUsageReport measure_usage(const Call& call, Client& client);
VerifyReport verify(const Call& call, Client& client, const std::optional<std::string>& ref);

}  // namespace mstore::remote
