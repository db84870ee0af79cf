#pragma once

#include <string_view>

#include "net/http.hpp"
#include "remote/backends/s3/settings.hpp"
#include "remote/backends/s3/signer.hpp"

namespace mstore::remote::s3 {

/// From the first source that is set up, in the AWS command's order: the environment, a web identity, the
/// credentials file, `credential_process`, the config file, a container's role, an instance's role. With
/// none, the id is empty. A source that is set up and fails is an error, and never a `net::ConnectionError`.
Credentials find_credentials(const net::Call& call, const net::Client& client, const Settings& settings);

/// The JSON of a process, a container or an instance. Throws a `RemoteError`, which shows none of it.
Credentials parse_credentials(std::string_view json);

}  // namespace mstore::remote::s3
