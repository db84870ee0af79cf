#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mstore/store.hpp"

namespace mstore {

struct RemoteGcOptions {
  /// Only estimates, and writes nothing.
  bool dry_run = false;
  /// How long an object outlives its last use. It only spares slow pushes and pulls a retry: 0 is safe.
  std::chrono::seconds grace = std::chrono::hours(24);
  /// False moves no chunk, and frees only packs that are wholly dead.
  bool repack = true;
};

/// Models in a bucket or a folder, which stores push to and pull from. It needs no server of its own.
///
/// Any number of threads, processes and hosts may use one at once, and a forked child may go on using it.
/// Every change is atomic, and durable once it returns. Calls that `Store` has too do as they do there. A
/// failure of the network or the service is a `RemoteError`.
class MSTORE_API Remote {
 public:
  /// `s3://BUCKET/PREFIX`, a folder, or, to read only, `http(s)://` serving either. Touches nothing: the
  /// first push creates the remote. Settings come from the usual `AWS_*` variables and files.
  Remote(const std::string& location);
  Remote(const char* location) : Remote(std::string(location)) {}
  Remote(const std::filesystem::path& location) : Remote(location.string()) {}

  /// A folder's is absolute. It holds no secret, and makes an equal `Remote` in any process.
  const std::string& location() const;

  /// Fetches no weights. Tensors are fetched into memory when first used, and always checked.
  Model open(const Ref& ref, const OpenOptions& options = {}) const;
  /// Fetches only the chunks of what is selected.
  Value load(const Ref& ref, const OpenOptions& options = {}, const Globs& select = {},
             const std::string& subtree = "") const;
  /// Goes through a temporary store beside `destination`, so that the model need not fit in memory.
  /// A subtree of up to 2 GiB is instead fetched alone.
  std::vector<std::filesystem::path> export_model(const Ref& ref, const std::filesystem::path& destination,
                                                  const std::string& format = "",
                                                  const std::string& subtree = "") const;

  std::vector<std::string> names() const;
  Version resolve(const Ref& ref) const;
  std::vector<Version> log(const std::string& name) const;
  /// Throws `NotFoundError` once the version has been removed.
  Dict metadata(const Version& version) const;
  std::string seal(const Ref& ref) const;
  Watch watch(const Ref& ref, const WatchOptions& options = {}) const;

  Version tag(const Ref& ref, const std::string& tag, const Expect& expect = {}) const;
  void untag(const std::string& name, const std::string& tag) const;
  Version promote(const Ref& ref, const std::string& tag, const PromoteOptions& options = {}) const;
  Version rollback(const std::string& name, const std::string& tag) const;
  std::vector<Version> remove(const Ref& ref, bool all = false) const;
  std::vector<Version> prune(const std::string& name, std::size_t keep,
                             const PruneOptions& options = {}) const;
  /// Deletes what no version has needed for the length of the grace. It takes no lock, and disturbs nobody.
  /// The report counts packs as segments.
  GcReport gc(const RemoteGcOptions& options = {}) const;

  /// Fetches, decodes and hashes one version or all.
  VerifyReport verify(const std::optional<Ref>& ref = std::nullopt) const;
  DiffReport diff(const Ref& a, const Ref& b, bool sizes = false) const;
  RemoteUsageReport usage() const;

 private:
  friend struct RemoteAccess;
  struct State;
  explicit Remote(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace mstore
