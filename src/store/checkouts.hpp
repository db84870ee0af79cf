#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/digest.hpp"
#include "os/context.hpp"

namespace mstore {

/// A folder of exports that are made once and then only read. Any of it may be deleted at any time.
///
/// - `ID.FORMAT/` holds one export, and `contents`: its files with their sizes. It comes and goes by a
/// rename.
/// - `ID.FORMAT.part/` is one that is being written or removed.
/// - `ID.FORMAT.lock` guards both, and exists only while it is held. A maker may go on to take a cache's and
///   the store's locks, so gc, which holds those, never waits for it.
class Checkouts {
 public:
  /// Writes into an empty folder, and returns every path written.
  using Write = std::function<std::vector<std::string>(const std::string& folder)>;
  using IsLive = std::function<bool(const Digest&)>;

  Checkouts(std::string root, Context context) : root_(std::move(root)), context_(std::move(context)) {}

  /// The export's folder. Finding a whole one takes no lock and no write access.
  std::string obtain(const Digest& id, const std::string& format, const Write& write) const;

  /// By model. Unfinished ones count.
  std::map<Digest, std::uint64_t> sizes() const;
  std::uint64_t total_size() const;
  /// Removes the exports of other models than the live ones, and what killed makers left. Returns their
  /// bytes.
  std::uint64_t sweep(const IsLive& is_live, bool dry_run) const;

 private:
  void make(const std::string& folder, const Write& write) const;
  std::uint64_t sweep_one(const std::string& folder, bool is_live, bool dry_run) const;
  void discard(const std::string& folder) const;

  std::string root_;
  Context context_;
};

}  // namespace mstore
