#pragma once

// Stores, remotes and caches: the places that hold versions. What they have in common is written once.

#ifdef SWIG
// clang-format off
%newobject watch;
%newobject follow;
// clang-format on
#else
#include <atomic>
#include <variant>

#include "facade.hpp"
#endif

namespace mstore {
namespace facade {

class WatchHandle {
 public:
#ifndef SWIG
  using Pulls = std::vector<TransferReport>;
  explicit WatchHandle(Watch watch, std::shared_ptr<Pulls> pulls = std::make_shared<Pulls>())
      : watch_(std::move(watch)), pulls_(std::move(pulls)) {}
#endif

  /// `Watch::next`, or without `waiting` `Watch::poll`. Gives the version, or None, and the reports of what
  /// was pulled for it.
  Value advance(bool waiting);

 private:
  WatchHandle();
  Watch watch_;
  std::shared_ptr<Pulls> pulls_;
  std::atomic<bool> in_use_ = false;
};

/// Any of the three. `options` are dicts with the keyword arguments of the Python API; a missing or None one
/// has its default, and one that the call does not know is refused.
class PlaceHandle {
 public:
  /// The absolute path of a store or a cache, or the location of a remote.
  Value path() const;
  Value resolve(const std::string& ref) const;
  ModelHandle* open(const std::string& ref, const Value& options) const;
  /// From `ModelHandle::reference`.
  ModelHandle* reopen(const Value& reference) const;
  Tree* load(const std::string& ref, const Value& options) const;
  Value metadata(const Value& version) const;
  WatchHandle* watch(const std::string& ref, const Value& options) const;

#ifndef SWIG
  using Place = std::variant<Store, Remote, Cache>;
  explicit PlaceHandle(Place held) : place(std::move(held)) {}
  bool is_store() const { return std::holds_alternative<Store>(place); }
  Place place;
#endif

 private:
  PlaceHandle();
};

/// A store or a remote.
class HistoryHandle : public PlaceHandle {
 public:
  Value export_model(const std::string& ref, const Path& destination, const Value& options) const;
  Value names() const;
  Value log(const std::string& name) const;
  std::string seal(const std::string& ref) const;
  Value tag(const std::string& ref, const std::string& tag, const Value& options) const;
  void untag(const std::string& name, const std::string& tag) const;
  Value promote(const std::string& ref, const std::string& tag, const Value& options) const;
  Value rollback(const std::string& name, const std::string& tag) const;
  Value remove(const std::string& ref, bool all) const;
  Value prune(const std::string& name, const Value& options) const;
  Value verify(const Value& ref) const;
  Value diff(const std::string& a, const std::string& b, bool sizes) const;
  Value usage() const;

#ifndef SWIG
  using PlaceHandle::PlaceHandle;
#endif

 private:
  HistoryHandle();
};

class RemoteHandle : public HistoryHandle {
 public:
  explicit RemoteHandle(const Path& location);

  Value gc(const Value& options) const;

#ifndef SWIG
  const Remote& remote() const { return std::get<Remote>(place); }
#endif
};

class CacheHandle : public PlaceHandle {
 public:
  /// An empty `path` means the default.
  CacheHandle(const RemoteHandle& remote, const Path& path, const Value& options);

  /// An empty `cache_dir` means none.
  Value checkout(const std::string& ref, const Path& cache_dir, const Value& options) const;
};

class StoreHandle : public HistoryHandle {
 public:
  StoreHandle();
  explicit StoreHandle(const Path& path);

  Value save(const std::string& name, const Value& tree, const Value& metadata, const Value& options) const;
  WriterHandle* writer(const std::string& name, const Value& metadata, const Value& options) const;
  Value derive(const std::string& base, const Value& tensors, const Value& metadata,
               const Value& options) const;
  Value import_model(const Path& source, const std::string& name, const Value& options) const;
  /// An empty `cache_dir` means none.
  Value checkout(const std::string& ref, const Path& cache_dir, const Value& options) const;
  Value gc(const Value& options) const;
  Value copy(const Value& refs, const StoreHandle& destination) const;
  Value push(const RemoteHandle& remote, const Value& refs, const Value& options) const;
  Value pull(const RemoteHandle& remote, const Value& refs, const Value& options) const;
  WatchHandle* follow(const RemoteHandle& remote, const std::string& ref, const Value& options) const;

#ifndef SWIG
  const Store& store() const { return std::get<Store>(place); }
#endif
};

/// From the `ModelHandle::reference` of a model in a file or a store.
ModelHandle* reopen(const Value& reference);

}  // namespace facade
}  // namespace mstore
