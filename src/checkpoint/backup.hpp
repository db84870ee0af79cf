#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/fork.hpp"
#include "remote/client.hpp"
#include "store/history.hpp"

namespace mstore {

/// The copy of a job's history in a remote. One thread may push while another pulls.
class Backup {
 public:
  /// Throws if the remote cannot be written to.
  Backup(std::string store_path, std::string name, std::shared_ptr<remote::Client> client);

  struct Standing {
    /// The store's versions up to this number have all reached the remote.
    std::uint64_t pushed_through = 0;
    /// The remote's counter, when its newest version was last accepted. Those above it may be a rival's.
    std::uint64_t remote_counter = 0;
    bool has_seen_remote = false;
  };
  Standing standing() { return *standing_.lock(); }
  const std::string& location() const { return client_->location(); }

  /// Asks the remote once, and soon gives up. Throws whatever stands in the way of reading it.
  void reach();
  /// Pushes the oldest version that the remote lacks. False if there was nothing left to look at. Throws
  /// `ConflictError` if another job has pushed.
  bool push_next();
  /// Makes the remote's newest version the store's, if it is newer. False if it is the remote that is behind.
  bool pull_if_newer();

  /// Whether it is the remote that failed, in a way that may pass.
  bool may_pass(const Error& error);

 private:
  remote::RemoteHistory look(const net::Call& call, const StoreDirectory& store);
  void require_no_rival(History& local, History& remote);
  void accept(std::uint64_t remote_counter);

  const std::string store_path_;
  const std::string name_;
  const std::shared_ptr<remote::Client> client_;
  Guarded<Standing> standing_;
};

}  // namespace mstore
