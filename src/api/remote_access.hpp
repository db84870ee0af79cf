#pragma once

#include "mstore/remote.hpp"
#include "remote/client.hpp"

namespace mstore {

/// The library's way into a `Remote`.
struct RemoteAccess {
  static Remote make(std::shared_ptr<remote::Backend> backend);
  static remote::Client& client(const Remote& remote);
  /// It keeps the remote's state alive.
  static std::shared_ptr<remote::Client> shared_client(const Remote& remote);
};

}  // namespace mstore
