#pragma once

#include <vector>

#include "mstore/store.hpp"
#include "remote/client.hpp"
#include "store/directory.hpp"
#include "transfer/requests.hpp"

namespace mstore {

/// `Store::push`. `store` has the context of `call`.
TransferReport push_versions(const net::Call& call, const StoreDirectory& store, const std::vector<Ref>& refs,
                             remote::Client& remote, const PushOptions& options);

/// The same for some commits and tags of `history`. `expect` is about the remote's newest version.
TransferReport push_commits(const net::Call& call, const StoreDirectory& store, History history,
                            NameRequests requests, remote::Client& remote, const Expect& expect);

}  // namespace mstore
