#pragma once

#include <vector>

#include "mstore/store.hpp"
#include "remote/client.hpp"
#include "store/directory.hpp"

namespace mstore {

/// `Store::push`. `store` has the context of `call`.
TransferReport push_versions(const net::Call& call, const StoreDirectory& store, const std::vector<Ref>& refs,
                             remote::Client& remote, const PushOptions& options);

}  // namespace mstore
