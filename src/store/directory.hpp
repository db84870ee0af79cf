#pragma once

#include <string>
#include <vector>

#include "base/digest.hpp"
#include "os/context.hpp"
#include "os/staged_file.hpp"

namespace mstore {

/// The paths inside a store, as one call sees it.
class StoreDirectory {
 public:
  explicit StoreDirectory(std::string root, Context context = Context::begin())
      : root_(std::move(root)), context_(std::move(context)) {}

  const Context& context() const { return context_; }
  os::FileSystem& file_system() const { return context_.file_system(); }

  const std::string& root() const { return root_; }
  std::string arena() const { return root_ + "/arena"; }
  std::string manifests() const { return root_ + "/manifests"; }
  std::string refs() const { return root_ + "/refs"; }
  std::string locks() const { return root_ + "/locks"; }
  std::string tmp() const { return root_ + "/tmp"; }
  /// These three may be deleted at any time.
  std::string checkouts() const { return root_ + "/checkouts"; }
  std::string hashes() const { return root_ + "/hashes"; }
  std::string remotes() const { return root_ + "/remotes"; }
  std::string index() const { return root_ + "/index.db"; }

  std::string segment(const Digest& id) const { return arena() + "/" + id.hex() + ".seg"; }
  std::string manifest(const Digest& id) const { return manifests() + "/" + id.hex(); }
  std::string history(const Digest& name_hash) const { return refs() + "/" + name_hash.hex(); }
  static Digest hash_of(const std::string& name);

  /// Files of other names, such as those that rsync is still writing, are left alone.
  std::vector<Digest> segment_ids() const;
  std::vector<Digest> manifest_ids() const;
  std::vector<Digest> name_hashes() const;

  /// False if nothing has been saved here. Throws if it is something else than a store.
  bool exists() const;
  /// Throws `NotFoundError` unless it exists.
  void require() const;
  /// Throws if there are models and no `refs/`, which would look as if all of them were dead.
  void require_refs() const;
  /// Makes the directories that are missing.
  void make_directories() const;
  /// Marks it as a store, unless it is. The caller holds the store's lock, which keeps gc out of `tmp/`.
  void mark() const;
  /// Makes the store's own entries durable, whoever made them.
  void sync_root() const;

  os::StagedFile stage(std::string destination) const {
    return os::StagedFile::inside(file_system(), tmp(), std::move(destination));
  }

 private:
  std::string format_file() const { return root_ + "/format"; }

  std::string root_;
  Context context_;
};

}  // namespace mstore
