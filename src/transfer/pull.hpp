#pragma once

#include <functional>
#include <vector>

#include "model/catalog.hpp"
#include "mstore/store.hpp"
#include "remote/client.hpp"
#include "store/directory.hpp"

namespace mstore {

/// Told of each model that is about to be fetched, before the store is locked or changed. It may throw.
using BeforeFetching = std::function<void(const Catalog& catalog)>;

/// `Store::pull`. `store` has the context of `call`.
TransferReport pull_versions(const net::Call& call, remote::Client& remote, const std::vector<Ref>& refs,
                             const StoreDirectory& store, const PullOptions& options,
                             const BeforeFetching& before_fetching = nullptr);

/// Makes the newest version of `history`, with its tags, the store's newest: under its own number if that is
/// high enough, and else under the next. It adds no version if the store's counter is no longer `counter`.
void pull_on_top(const net::Call& call, remote::Client& remote, remote::RemoteHistory history,
                 const StoreDirectory& store, std::uint64_t counter);

}  // namespace mstore
