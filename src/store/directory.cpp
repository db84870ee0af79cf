#include "store/directory.hpp"

#include <filesystem>
#include <set>

#include "arena/container.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {
namespace {

std::vector<Digest> ids_in(const std::string& directory, std::string_view suffix) {
  std::vector<Digest> ids;
  for (const std::string_view name : os::list_directory(directory)) {
    if (!name.ends_with(suffix)) continue;
    if (const auto id = Digest::parse(name.substr(0, name.size() - suffix.size()))) ids.push_back(*id);
  }
  return ids;
}

void make_missing(os::FileSystem& file_system, const std::string& path) {
  if (os::status(path)) return;
  make_missing(file_system, os::parent_of(path));
  file_system.make_directory(path);
}

/// Those on the same file system, as they are once links are followed.
void sync_ancestors(os::FileSystem& file_system, const std::string& path) {
  std::error_code error;
  std::filesystem::path at = std::filesystem::canonical(path, error);
  if (error) throw SystemError(error.value(), "find", path);
  const std::uint64_t device = os::status(at).value_or(os::Status()).device;
  while (at.has_relative_path()) {
    at = at.parent_path();
    if (os::status(at).value_or(os::Status()).device != device) return;
    file_system.sync_directory(at);
  }
}

}  // namespace

Digest StoreDirectory::hash_of(const std::string& name) {
  return Digest::of(bytes_of(name));
}

std::vector<Digest> StoreDirectory::segment_ids() const {
  return ids_in(arena(), ".seg");
}

std::vector<Digest> StoreDirectory::manifest_ids() const {
  return ids_in(manifests(), "");
}

std::vector<Digest> StoreDirectory::name_hashes() const {
  return ids_in(refs(), "");
}

bool StoreDirectory::exists() const {
  if (!os::status(format_file())) {
    const std::optional<os::Status> found = os::status(root_);
    if (!found) return false;
    if (!found->is_directory()) {
      throw FormatError(cat(quote(root_),
                            " is a file, and a store is a directory; a model file can be opened, inspected "
                            "or imported by its path"));
    }
    // Another process may be making the store at this moment.
    const std::set<std::string> ours = {"arena",   "manifests", "refs",      "locks",
                                        "tmp",     "format",    "index.db",  "hashes",
                                        "remotes", "checkouts", "lost+found"};
    for (const std::string& name : os::list_directory(root_)) {
      if (!ours.contains(name) && !name.starts_with('.')) {
        throw FormatError(cat(quote(root_), " is not a store: it holds ", quote(name),
                              " and has no 'format' file; choose a new or empty directory"));
      }
    }
    // gc must never sweep a tmp/ that is someone else's.
    const bool holds_models = !name_hashes().empty();
    const bool foreign_tmp =
        ids_in(tmp(), "").size() < os::list_directory(tmp()).size() && !os::status(locks());
    if (!os::status(format_file())) {
      if (foreign_tmp)
        throw FormatError(cat(quote(root_), " is not a store; choose a new or empty directory"));
      if (!holds_models) return false;
      throw CorruptError(cat(quote(format_file()), " is missing; copy it from any other store"));
    }
  }
  const os::File file = os::File::open(format_file());
  const Header header = read_header(file, magic::store);
  const Table checked(file, header, false);
  return true;
}

void StoreDirectory::require() const {
  if (!exists())
    throw NotFoundError(cat("there is no store at ", quote(root_), "; the first save or import creates one"));
}

void StoreDirectory::require_refs() const {
  if (os::status(refs()) || manifest_ids().empty()) return;
  // Another process may have made the store in between.
  if (os::status(refs())) return;
  throw CorruptError(
      cat(quote(refs()), " is missing; restore it from a copy, or create it empty to give up every model"));
}

void StoreDirectory::make_directories() const {
  if (os::status(locks()) && os::status(tmp()) && os::status(arena()) && os::status(manifests()) &&
      os::status(refs())) {
    return;
  }
  require_refs();
  for (const std::string& path : {locks(), arena(), manifests(), refs()}) make_missing(file_system(), path);
  // A copy may have left out empty directories; a new store is synced by its first commit. tmp/ comes last,
  // so that if this process is killed before the sync, the next one repeats it.
  if (os::status(format_file())) sync_root();
  make_missing(file_system(), tmp());
}

void StoreDirectory::mark() const {
  if (os::status(format_file())) return;
  // A writer that was killed may have made any of these, so the mark stands for their being durable.
  sync_ancestors(file_system(), root_);
  os::StagedFile staged = stage(format_file());
  ContainerWriter(staged, true).finish(magic::store, {});
  staged.sync();
  staged.publish();
}

void StoreDirectory::sync_root() const {
  file_system().sync_directory(root_);
}

}  // namespace mstore
