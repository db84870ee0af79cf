#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mstore/model.hpp"
#include "mstore/watch.hpp"

namespace mstore {

class Remote;

/// What must be the name's newest version for a commit to go ahead, or hold a tag for that to move; otherwise
/// the call throws `ConflictError`.
struct Expect {
  /// Anything will do.
  Expect() = default;
  Expect(const Version& version) : number(version.number), id(version.id) {}
  /// The name must have no version, or no such tag.
  static Expect absent() { return Version{}; }

  /// 0 for no version.
  std::optional<std::uint64_t> number;
  /// Not checked if empty.
  std::string id;
};

struct CommitOptions {
  std::vector<std::string> tags;
  Expect expect;
  /// Keeps the chunks out of the page cache, with `O_DIRECT` or, where that is refused, by dropping each
  /// block once it is written. Their first load is then cold, and so is the comparison when they are saved
  /// again.
  bool direct = false;
};

/// What `derive` changes.
struct Changes {
  /// By flat name. A known name is replaced, and the names tied to it follow unless they are given too.
  /// A new name joins the deepest dict that its path leads to.
  Dict tensors;
  /// Flat names of leaves or subtrees.
  std::vector<std::string> remove;
  /// Merged into the base's, key by key.
  Attachments attachments;
};

struct GcOptions {
  /// Only estimates. It waits for nobody, and nobody for it.
  bool dry_run = false;
  /// How long to wait for other writers before throwing `ConflictError`.
  std::chrono::milliseconds wait{30000};
  /// False copies no chunk, so it is quick and needs no room, but frees only segments that are wholly dead.
  bool repack = true;
};

struct CheckoutOptions {
  /// As for `export_model`. The default is a folder, unless the model came from one GGUF or ONNX file.
  std::string format;
  /// A folder to keep it in, in place of the store. `gc` and `usage` do not look there.
  std::optional<std::filesystem::path> cache_dir;
};

struct PromoteOptions {
  /// How many former holders are remembered, as the tags `TAG~1` and so on.
  std::size_t keep = 3;
  Expect expect;
};

struct PruneOptions {
  /// Spares the versions that are younger.
  std::optional<std::chrono::milliseconds> older_than;
  /// Only says what would go.
  bool dry_run = false;
};

struct PushOptions {
  /// Every version and tag of each name.
  bool all = false;
  /// The model in the remote to code deltas against. It is fetched if this store lacks it.
  std::optional<Ref> base;
  /// Without `base`: take the name's previous version, or else the nearest model that both sides hold.
  bool find_base = true;
  /// False sends every chunk raw.
  bool compress = true;
  /// For one ref: what must hold its tag in the remote, or, if it names no tag, be the newest there.
  Expect expect;
};

struct PullOptions {
  /// Every version and tag of each name.
  bool all = false;
  /// The name in this store, for refs of one name.
  std::optional<std::string> name;
  /// Hashes the chunks that the store has already, and fetches those that are damaged.
  bool verify = false;
};

/// Saves a model one tensor at a time. Destroying it before `commit` leaves the store as it was.
/// Calls are thread-safe. It holds off `gc` while it is open, and is of no use in a forked child.
/// One that has been moved from can only be assigned to or destroyed.
class MSTORE_API Writer {
 public:
  Writer(Writer&&) noexcept;
  Writer& operator=(Writer&&) noexcept;
  ~Writer();

  /// Consumes the bytes before it returns. Separate calls never tie, since freed addresses get reused.
  /// A refused value leaves the writer usable; a failed write closes it.
  void add(const std::string& name, const Value& value);
  Version commit();
  void abort();

 private:
  friend class Store;
  struct State;
  explicit Writer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// A directory of named, versioned models that share their bytes.
///
/// The object holds only a path, and any number of threads and processes may use one store at once.
/// Every change is atomic, and durable once it returns. Reading takes no lock and needs no write access.
class MSTORE_API Store {
 public:
  /// `$MSTORE_DIR`, or else `mstore` under `$XDG_DATA_HOME`.
  Store();
  /// Touches nothing: the first save creates the store.
  explicit Store(const std::filesystem::path& path);

  /// Absolute.
  const std::filesystem::path& path() const { return path_; }

  Version save(const std::string& name, const Value& tree, const Attachments& attachments = {},
               const CommitOptions& options = {}) const;
  Writer writer(const std::string& name, const Attachments& attachments = {},
                const CommitOptions& options = {}) const;
  /// Commits `base` with `changes`, under `name` or else its own, without touching unchanged storages.
  /// From a bare name onto itself, it expects that no other commit comes between.
  Version derive(const Ref& base, const std::optional<std::string>& name, const Changes& changes,
                 const CommitOptions& options = {}) const;
  /// From a file, a shard index, a folder, or `hf://ORG/MODEL[@REVISION]`. `select` picks files of the last
  /// two.
  Version import_model(const std::filesystem::path& source, const std::string& name, const Globs& select = {},
                       const CommitOptions& options = {}, const ImportOptions& taking = {}) const;

  Model open(const Ref& ref, const OpenOptions& options = {}) const;
  /// `open` and `Model::tree` in one call. `verify` reads only what is selected.
  Value load(const Ref& ref, const OpenOptions& options = {}, const Globs& select = {},
             const std::string& subtree = "") const;
  /// As `mstore::export_model`.
  std::vector<std::filesystem::path> export_model(const Ref& ref, const std::filesystem::path& destination,
                                                  const std::string& format = "",
                                                  const std::string& subtree = "") const;
  /// The path of a read-only export, for tools that want one. It costs a copy, which is made once for each id
  /// and format however many processes ask. It appears whole or not at all, and `gc` removes it once no
  /// version has its id.
  std::filesystem::path checkout(const Ref& ref, const CheckoutOptions& options = {}) const;

  /// Sorted. Empty if the store does not exist yet.
  std::vector<std::string> names() const;
  Version resolve(const Ref& ref) const;
  /// Newest first.
  std::vector<Version> log(const std::string& name) const;
  /// Works for a removed version too, until the next gc.
  Dict metadata(const Version& version) const;
  /// "sha256:HEX", over the model and every byte of it. It is the same in every store and remote, and
  /// `NAME@sha256:HEX` names no other content.
  std::string seal(const Ref& ref) const;
  Watch watch(const Ref& ref, const WatchOptions& options = {}) const;

  /// A tag names one version of a name; tagging again moves it.
  Version tag(const Ref& ref, const std::string& tag, const Expect& expect = {}) const;
  /// Moves the tag, and its former holders to `TAG~1`, `TAG~2` and so on, in one commit.
  Version promote(const Ref& ref, const std::string& tag, const PromoteOptions& options = {}) const;
  /// Undoes the last `promote`, and returns the version that holds the tag again.
  Version rollback(const std::string& name, const std::string& tag) const;
  void untag(const std::string& name, const std::string& tag) const;
  /// Returns what it removed. A bare name needs `all`. Only `gc` frees bytes.
  std::vector<Version> remove(const Ref& ref, bool all = false) const;
  /// Keeps the `keep` newest versions and every tagged one, and returns the others, newest first.
  std::vector<Version> prune(const std::string& name, std::size_t keep,
                             const PruneOptions& options = {}) const;
  /// Frees what no version uses, and heals damaged chunks that have a sound copy. Readers are undisturbed.
  /// Throws `ConflictError` if this process has a `Writer` open on the store.
  GcReport gc(const GcOptions& options = {}) const;
  /// Copies versions with their ids, names and tags, sending only the chunks that are missing.
  /// Repeating it changes nothing, and an older version never becomes the newest. Returns the versions as the
  /// destination numbers them.
  std::vector<Version> copy(const std::vector<Ref>& refs, const Store& destination) const;
  /// As `copy`, and also says what this call sent and which tags it moved.
  TransferReport copy_with_report(const std::vector<Ref>& refs, const Store& destination) const;

  /// Sends versions, and only the chunks that the remote lacks. Of tags, it moves only one that a ref names.
  /// Repeated after an interruption, it goes on from where it was.
  TransferReport push(const Remote& remote, const std::vector<Ref>& refs,
                      const PushOptions& options = {}) const;
  /// As `push`, the other way. Versions keep the remote's numbers, and appear whole or not at all. Throws
  /// `ConflictError` if another model holds a number here.
  TransferReport pull(const Remote& remote, const std::vector<Ref>& refs,
                      const PullOptions& options = {}) const;
  /// Watches a remote's ref, and pulls each version before it gives it. `on_pull` hears what that moved.
  Watch follow(const Remote& remote, const Ref& ref, const PullOptions& options = {},
               const WatchOptions& watching = {},
               std::function<void(const TransferReport&)> on_pull = nullptr) const;

  /// Hashes one version or the whole store, on all cores. Damage is reported, not thrown.
  VerifyReport verify(const std::optional<Ref>& ref = std::nullopt) const;
  /// As `mstore::diff`.
  DiffReport diff(const Ref& a, const Ref& b, bool sizes = false) const;
  UsageReport usage() const;

 private:
  std::filesystem::path path_;
};

}  // namespace mstore
