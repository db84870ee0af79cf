#pragma once

#include <vector>

#include "remote/client.hpp"
#include "store/directory.hpp"

namespace mstore {

/// What a store remembers of one remote, under `remotes/`. None of it is needed. Thread-safe.
class RemoteNotes {
 public:
  RemoteNotes(StoreDirectory store, remote::Client& client);

  /// The remote's root; null if it has none. Throws `RemoteError` if this store has seen a later one.
  remote::RootPtr read_root(const net::Call& call) const;
  void note(const remote::Root& root) const;

  /// From its copy here, if there is one. Throws as `Object::fetch` does.
  remote::PieceTable index(const net::Call& call, const remote::Reference& reference) const;
  void keep_index(const remote::Key& key, const remote::Object& index) const;
  /// Drops the copies of indexes that the root does not list.
  void drop_other_indexes(const remote::Root& root) const;

  /// Packs that a push has uploaded and not yet committed, for the next to go on from.
  void note_upload(const remote::Root& root, const remote::Pack& pack) const;
  /// Only those that may still be named under this root.
  std::vector<remote::Pack> uploads(const remote::Root& root) const;
  void forget_upload(const remote::Key& pack) const;

 private:
  std::string path_of(std::string_view folder, const std::string& name) const;

  const StoreDirectory store_;
  remote::Client& client_;
  const std::string folder_;
};

}  // namespace mstore
