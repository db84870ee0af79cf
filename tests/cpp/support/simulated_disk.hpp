#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "support/support.hpp"

namespace mstore::test {

struct Call {
  /// "create", "open_direct", "write", "truncate", "sync", "sync_directory", "rename", "remove" or
  /// "make_directory".
  std::string kind;
  /// Relative to the disk's root; for a rename, the new name.
  std::string path;

  bool is_sync() const { return kind.starts_with("sync"); }
  bool syncs(const std::string& folder) const { return kind == "sync_directory" && path.ends_with(folder); }
};

/// What becomes of a call: one of these, or a positive `errno` with which it fails.
enum Outcome : int { proceeds = 0, writes_half = -1, does_nothing = -2 };

/// Files by relative path; null stands for a directory.
using Image = std::map<std::string, std::shared_ptr<const std::string>>;

/// Replaces whatever is at `root`.
void write_image(const Image& image, const fs::path& root);

/// Passes calls under one directory on to the real file system, and knows what a power cut could leave.
///
/// It promises as little as POSIX does. A file holds only what it held when it was last synced. Each
/// change to a directory since its last sync may or may not have lasted, whatever became of the others,
/// and the two ends of a rename are separate changes.
class SimulatedDisk final : public QuickDisk {
 public:
  /// What is there already counts as durable.
  explicit SimulatedDisk(fs::path root);

  /// Asked before each call, from any thread, one at a time.
  std::function<int(const Call&)> decide;
  /// Told after each call that changes what a power cut could leave, on the thread of the operation.
  std::function<void()> on_change;

  /// Every combination of the unsynced changes; past seven of those, the ones that differ from all or from
  /// none in at most two. A `tmp` directory always keeps the most litter that it can.
  std::vector<Image> after_power_cut() const;

  os::File create(const std::string& path) override;
  std::optional<os::File> open_direct(const os::File& file) override;
  std::size_t write(const os::File& file, std::uint64_t offset, std::span<const iovec> pieces) override;
  void truncate(const os::File& file, std::uint64_t size) override;
  void sync(const os::File& file) override;
  void sync_directory(const std::string& path) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  bool make_directory(const std::string& path) override;

 private:
  /// A file's durable bytes, or a directory.
  using Node = std::shared_ptr<Image::mapped_type>;
  using Entries = std::map<std::string, Node>;
  struct Change {
    std::string path;
    /// Null for a removal.
    Node node;
  };

  std::string relative(const std::string& path) const;
  int begin(const std::string& kind, const std::string& path);
  void change(const std::string& path, const Node& node);
  /// Changes the entries, and then tells `on_change`.
  void record(const std::function<void()>& edit);
  /// What a renamed directory holds is as durable under its new name as under the old.
  void carry_contents(const std::string& from, const std::string& to);
  static void apply(const Change& change, Entries& entries);

  const fs::path root_;
  std::mutex mutex_;
  /// Guards what follows, since a push writes on several threads.
  mutable std::mutex entries_mutex_;
  Entries current_;
  Entries durable_;
  std::vector<Change> unsynced_;
};

}  // namespace mstore::test
