#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "base/fork.hpp"
#include "remote/history.hpp"
#include "remote/manifest.hpp"
#include "remote/root.hpp"

namespace mstore::remote {

using RootPtr = std::shared_ptr<const Root>;

/// A version, as one root had it.
struct Located {
  Version version;
  Commit commit;
  ModelRecord record;
};

/// The version that was being read has been removed and collected.
class VersionGone : public NotFoundError {
 public:
  using NotFoundError::NotFoundError;
};

/// Reads a remote's records, and remembers the last root and a few histories. Thread-safe.
class Client {
 public:
  explicit Client(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

  Backend& backend() const { return *backend_; }
  const std::string& location() const { return backend_->location(); }

  /// One request. Null if there is no remote. Throws `RemoteError` if it is older than one seen before.
  RootPtr root(const Call& call);
  /// Throws `NotFoundError` if there is no remote.
  RootPtr require_root(const Call& call);
  [[noreturn]] void throw_absent() const;
  /// For a root that this process has just written.
  void note(RootPtr root);
  /// Whether this process has found the server's conditional writes sound.
  bool is_probed() const { return probed_; }
  void set_probed() { probed_ = true; }

  /// Calls `read` with the root, and again with a later one for as long as gc deletes what it needs.
  template <typename Read>
  auto reading(const Call& call, const Read& read) {
    for (RootPtr current = require_root(call);;) {
      try {
        return read(current);
      } catch (const MissingObject&) {
        if (!move_on(call, current)) throw;
      }
    }
  }
  /// Replaces `current` by a later root, if there is one.
  bool move_on(const Call& call, RootPtr& current);

  /// Empty for a name that the root lacks.
  RemoteHistory history(const Call& call, const Root& root, const std::string& name);
  /// Throws `NotFoundError` if it has no version.
  RemoteHistory require_history(const Call& call, const Root& root, const std::string& name);
  /// Spares reading back a history that this process has just written.
  void note(const Key& key, const Object& history);

  Located locate(const Call& call, const Root& root, const ParsedRef& ref);
  Located locate(const Call& call, const std::string& ref);
  /// For a ref that always names the same version: from the last root, with no request, if that has it.
  Located locate_again(const Call& call, const std::string& ref);
  Version resolve(const Call& call, const std::string& ref) { return locate(call, ref).version; }
  Digest identity(const Call& call) { return require_root(call)->identity; }

  /// Checked against the id and the seal. Throws `MissingObject`.
  std::shared_ptr<const RemoteManifest> manifest(const Call& call, const Digest& id,
                                                 const ModelRecord& record);
  /// Follows gc, and updates `located`. Throws `VersionGone` too.
  std::shared_ptr<const RemoteManifest> manifest(const Call& call, Located& located);
  /// Looks for the model's manifest under a new root; false if it is the same. Throws `VersionGone`.
  bool relocate(const Call& call, Located& located);

 private:
  RootPtr fetch_root(const Call& call, const RootPtr& known);

  struct Memory {
    RootPtr root;
    /// The most recently used last.
    std::vector<std::pair<Key, Object>> histories;
  };

  const std::shared_ptr<Backend> backend_;
  Guarded<Memory> memory_;
  std::atomic<bool> probed_ = false;
};

/// For a root of the same remote that is older than one seen before. `way_out` is for an intended restore.
[[noreturn]] void throw_rolled_back(const std::string& location, std::uint64_t seen, std::uint64_t found,
                                    const std::string& way_out);

}  // namespace mstore::remote
