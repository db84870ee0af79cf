#include "hub/local_cache.hpp"

#include <filesystem>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "os/small_file.hpp"

namespace mstore::hub {

LocalCache::LocalCache(const Settings& settings, Address address) : address_(std::move(address)) {
  if (!settings.local_cache.empty()) root_ = cat(settings.local_cache, "/models--", address_.flat_name());
}

Listing LocalCache::list() const {
  namespace fs = std::filesystem;
  Listing listing{address_.revision};
  if (!root_.empty() && !is_git_hash(listing.commit)) {
    listing.commit = os::read_small_file(cat(root_, "/refs/", address_.revision)).value_or("");
    if (listing.commit.ends_with('\n')) listing.commit.pop_back();
  }
  const fs::path snapshot = cat(root_, "/snapshots/", listing.commit);
  std::error_code error;
  fs::recursive_directory_iterator entry;
  if (!root_.empty() && is_git_hash(listing.commit))
    entry = fs::recursive_directory_iterator(snapshot, error);
  for (; entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    const std::optional<os::Status> status = os::status(entry->path());
    const std::string path = entry->path().lexically_relative(snapshot);
    // A file is a link to a blob that is named by its hash, unless the disk has no links.
    if (status && status->is_regular() && is_safe_file_name(path))
      listing.files[path] = {status->size, fs::read_symlink(entry->path(), error).filename()};
  }
  if (!listing.files.empty()) return listing;
  throw NotFoundError(cat("the hub is set to offline, and ", quote(address_.text()),
                          " is not in huggingface_hub's cache", root_.empty() ? "" : " at " + quote(root_),
                          "; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or download it first"));
}

std::string LocalCache::path_of(const Listing& listing, const std::string& file) const {
  if (root_.empty()) return "";
  const File& known = listing.files.at(file);
  return known.has_hash() ? cat(root_, "/blobs/", known.hash)
                          : cat(root_, "/snapshots/", listing.commit, "/", file);
}

}  // namespace mstore::hub
