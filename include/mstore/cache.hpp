#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "mstore/remote.hpp"

namespace mstore {

struct CacheOptions {
  /// The cap on the bytes of its chunks and checkouts. Without one, nothing is evicted until the disk is
  /// nearly full.
  std::optional<std::uint64_t> max_bytes;
  /// Never ask the remote.
  bool offline = false;
};

/// A store with a size cap that fills itself from a remote, once however many threads and processes ask, and
/// evicts the versions that have gone unused the longest without harming their readers.
///
/// A cached version that is named by its number, id or seal needs no network. For any other ref, a remote
/// that cannot be reached gives the last known version, with a warning.
class MSTORE_API Cache {
 public:
  /// An empty `path` means a folder for this remote under `$MSTORE_CACHE`, or else under `mstore` in
  /// `$XDG_CACHE_HOME`. Touches nothing.
  explicit Cache(Remote remote, const std::filesystem::path& path = {}, const CacheOptions& options = {});

  const Remote& remote() const { return remote_; }
  /// Absolute.
  const std::filesystem::path& path() const { return path_; }
  const CacheOptions& options() const { return options_; }

  /// Fetches no weights.
  Version resolve(const Ref& ref) const;
  /// A mapped model, fetched first if need be. One that is larger than the cap is refused.
  Model open(const Ref& ref, const OpenOptions& options = {}) const;
  Value load(const Ref& ref, const OpenOptions& options = {}, const Globs& select = {},
             const std::string& subtree = "") const;
  /// As `Store::checkout`. The copy counts towards the cap, and is evicted with its version.
  std::filesystem::path checkout(const Ref& ref, const CheckoutOptions& options = {}) const;
  /// From the cache if the version is there, and else from the remote.
  Dict metadata(const Version& version) const;
  /// Each version has been fetched by the time that it is given.
  Watch watch(const Ref& ref, const WatchOptions& options = {}) const;

 private:
  Remote remote_;
  std::filesystem::path path_;
  CacheOptions options_;
};

}  // namespace mstore
