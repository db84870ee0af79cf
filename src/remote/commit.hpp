#pragma once

#include <functional>
#include <optional>

#include "remote/client.hpp"

// Changing a remote: every change is one conditional write of its root.
namespace mstore::remote {

/// Throws `UnsupportedError` if the remote holds something of a later release's that this one would lose.
void require_known_format(const Client& client, const Root& root);

/// Makes sure that the server honours conditional writes, unless the root says that this endpoint does.
/// Throws `UnsupportedError` if it does not, or as `require_known_format` does.
void require_conditional_writes(const Call& call, Client& client, const Root& root);

/// As `Client::require_root`, but it tells a remote that has lost its root from one that never had any.
RootPtr require_root_for_upkeep(const Call& call, Client& client);

/// For a remote that had no root. Returns the new one, or that of a rival who came first.
RootPtr create_remote(const Call& call, Client& client);

/// Gives what is to replace a root, or nothing if that needs no change. What it names must be listed by the
/// root that it was given, or have been uploaded with a stamp at or above that root's floor.
using Attempt = std::function<std::optional<Root>(const Root& current)>;

/// Tries, from `current` on, until one attempt lands. Returns the root as of then.
RootPtr commit(const Call& call, Client& client, RootPtr current, const Attempt& attempt);

/// Uploads a history, and enters it in `next`.
void enter_history(const Call& call, Client& client, Root& next, RemoteHistory& history);

/// Replaces a history, unread, by one with no versions and the same counter.
void give_up_history(const Call& call, Client& client, const std::string& name);

/// Commits what `change` does to a history that has a version.
void change_history(const Call& call, Client& client, const std::string& name,
                    const std::function<void(RemoteHistory&)>& change);

}  // namespace mstore::remote
