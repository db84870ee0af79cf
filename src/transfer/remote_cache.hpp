#pragma once

#include <optional>
#include <string>

#include "mstore/cache.hpp"
#include "remote/client.hpp"
#include "transfer/cache_notes.hpp"
#include "transfer/capped_store.hpp"

namespace mstore {

/// There is nothing at a remote's location. Once there has been, it is likelier a disk that is not mounted
/// than the end of every model.
class MissingRemote : public NotFoundError {
 public:
  explicit MissingRemote(const NotFoundError& error) : NotFoundError(error) {}
};

/// Whether it is the remote that failed, and not the store at `local_root`.
bool is_outage(const Error& error, const std::string& local_root);

/// One call of a `Cache`. Its store has the remote's names and numbers, and no tags: what a ref last named is
/// in its notes.
class RemoteCache {
 public:
  RemoteCache(const net::Call& call, remote::Client& remote, const std::string& path,
              const CacheOptions& options, const Ref& ref);

  Version resolve();
  Model open(const OpenOptions& options);
  /// Evicts other models, for a checkout of one that `open` gave.
  void make_room_beside(const Model& model, std::uint64_t bytes) const;

  /// What the remote says now, in one request if nothing has changed; or what is known, if that will do.
  Version look();
  /// For what `look` gave.
  Model obtain(const Version& version, const OpenOptions& options);
  /// The version that the ref named last, if the cache holds it.
  std::optional<Version> known() const;

 private:
  bool is_pinned() const;
  std::optional<Version> known_as_pinned() const;
  std::optional<Version> known_by_answers() const;
  std::optional<Version> held(const CacheNotes::Answer& answer) const;
  std::optional<Model> open_known(const OpenOptions& options) const;
  bool is_ours() const;
  bool is_passing(const Error& error) const;
  bool may_fall_back(const Error& error) const;
  void warn_of_fallback(const Error& error, const Version& version) const;
  [[noreturn]] void refuse_offline() const;
  void refuse_ordinary_store() const;

  Version ask(const net::Call& call);
  Version locate(const net::Call& call, const remote::Root& root);
  void adopt(const Digest& identity);
  void adopt_alone();
  void remember(const Version& version) const;

  Model obtain_once(const Version& version, const OpenOptions& options);
  std::optional<Model> find(const Version& version, const OpenOptions& options) const;
  Model fill(const Version& version, const OpenOptions& options);
  void pull(const Version& version, const std::optional<Digest>& base, bool verify) const;
  void repair(const Version& version) const;
  std::optional<Digest> base_of(const Version& version) const;
  Ref exact_ref(const Version& version) const;

  const net::Call call_;
  remote::Client& remote_;
  const bool offline_;
  const std::string ref_;
  const ParsedRef parsed_;
  const StoreDirectory store_;
  const CappedStore capped_;
  const CacheNotes notes_;
  /// Of the remote that has answered in this call.
  std::optional<Digest> identity_;
  /// The remote has said that the ref names nothing.
  bool gone_ = false;
};

}  // namespace mstore
