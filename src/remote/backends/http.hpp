#pragma once

#include <memory>

#include "net/url.hpp"
#include "remote/backend.hpp"

namespace mstore::remote {

/// A web server's copy of a remote, to read only. The URL's user and query go with each request to that
/// server, and to no other.
std::shared_ptr<Backend> open_http(net::Url url);

}  // namespace mstore::remote
