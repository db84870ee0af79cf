#include "support/simulated_disk.hpp"

#include <algorithm>
#include <set>

namespace mstore::test {
namespace {

std::string folder_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

/// As bit masks.
std::set<std::uint64_t> subsets_to_try(std::size_t count) {
  require(count < 64, "too many unsynced changes");
  const std::uint64_t all = (std::uint64_t{1} << count) - 1;
  std::set<std::uint64_t> subsets = {0, all};
  for (std::uint64_t subset = 0; count <= 7 && subset < all; ++subset) subsets.insert(subset);
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t j = 0; j <= i; ++j) {
      const std::uint64_t few = std::uint64_t{1} << i | std::uint64_t{1} << j;
      subsets.insert({few, all ^ few});
    }
  }
  return subsets;
}

}  // namespace

void write_image(const Image& image, const fs::path& root) {
  fs::remove_all(root);
  fs::create_directory(root);
  for (const auto& [path, bytes] : image) {
    if (bytes) {
      write_file(root / path, *bytes);
    } else {
      fs::create_directory(root / path);
    }
  }
}

SimulatedDisk::SimulatedDisk(fs::path root) : root_(std::move(root)) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root_)) {
    const Node node = std::make_shared<Image::mapped_type>();
    if (!entry.is_directory()) *node = std::make_shared<const std::string>(read_file(entry));
    current_[relative(entry.path())] = node;
  }
  durable_ = current_;
}

std::string SimulatedDisk::relative(const std::string& path) const {
  return path.substr(std::min(path.size(), root_.native().size() + 1));
}

int SimulatedDisk::begin(const std::string& kind, const std::string& path) {
  const std::lock_guard lock(mutex_);
  const int outcome = decide ? decide({kind, relative(path)}) : proceeds;
  if (outcome > 0) throw SystemError(outcome, kind, path);
  return outcome;
}

void SimulatedDisk::apply(const Change& change, Entries& entries) {
  if (change.node) {
    entries[change.path] = change.node;
  } else {
    entries.erase(change.path);
  }
}

void SimulatedDisk::change(const std::string& path, const Node& node) {
  unsynced_.push_back({relative(path), node});
  apply(unsynced_.back(), current_);
}

void SimulatedDisk::carry_contents(const std::string& from, const std::string& to) {
  for (Entries* entries : {&current_, &durable_}) {
    Entries carried;
    for (auto at = entries->lower_bound(from); at != entries->end() && at->first.starts_with(from); ++at)
      carried[to + at->first.substr(from.size())] = at->second;
    for (const auto& [path, node] : carried) (*entries)[path] = node;
  }
  for (const Change& change : std::vector(unsynced_)) {
    if (change.path.starts_with(from))
      unsynced_.push_back({to + change.path.substr(from.size()), change.node});
  }
}

void SimulatedDisk::record(const std::function<void()>& edit) {
  {
    const std::lock_guard lock(entries_mutex_);
    edit();
  }
  if (on_change) on_change();
}

std::vector<Image> SimulatedDisk::after_power_cut() const {
  const std::lock_guard lock(entries_mutex_);
  Entries base = durable_;
  std::vector<Change> uncertain;
  for (const Change& change : unsynced_) {
    if (!folder_of(change.path).ends_with("/tmp")) {
      uncertain.push_back(change);
    } else if (change.node) {
      apply(change, base);
    }
  }
  std::vector<Image> images;
  for (const std::uint64_t subset : subsets_to_try(uncertain.size())) {
    Entries entries = base;
    for (std::size_t i = 0; i < uncertain.size(); ++i) {
      if ((subset >> i & 1) != 0) apply(uncertain[i], entries);
    }
    // A directory sorts before what it holds, which is lost with it.
    Image& image = images.emplace_back();
    for (const auto& [path, node] : entries) {
      const std::string folder = folder_of(path);
      if (folder.empty() || image.contains(folder)) image.emplace_hint(image.end(), path, *node);
    }
  }
  return images;
}

os::File SimulatedDisk::create(const std::string& path) {
  begin("create", path);
  os::File file = FileSystem::create(path);
  record([&] { change(path, std::make_shared<Image::mapped_type>(std::make_shared<const std::string>())); });
  return file;
}

std::optional<os::File> SimulatedDisk::open_direct(const os::File& file) {
  if (begin("open_direct", file.path()) == does_nothing) return {};
  return FileSystem::open_direct(file);
}

std::size_t SimulatedDisk::write(const os::File& file, std::uint64_t offset, std::span<const iovec> pieces) {
  if (begin("write", file.path()) != writes_half) return FileSystem::write(file, offset, pieces);
  const iovec half{pieces[0].iov_base, (pieces[0].iov_len + 1) / 2};
  return FileSystem::write(file, offset, {&half, 1});
}

void SimulatedDisk::truncate(const os::File& file, std::uint64_t size) {
  begin("truncate", file.path());
  FileSystem::truncate(file, size);
}

void SimulatedDisk::sync(const os::File& file) {
  if (begin("sync", file.path()) == does_nothing) return;
  const auto bytes = std::make_shared<const std::string>(read_file(file.path()));
  record([&] { *current_.at(relative(file.path())) = bytes; });
}

void SimulatedDisk::sync_directory(const std::string& path) {
  if (!path.starts_with(root_.native()) || begin("sync_directory", path) == does_nothing) return;
  const auto inside = [folder = relative(path)](const Change& change) {
    return folder_of(change.path) == folder;
  };
  record([&] {
    for (const Change& change : unsynced_) {
      if (inside(change)) apply(change, durable_);
    }
    std::erase_if(unsynced_, inside);
  });
}

void SimulatedDisk::rename(const std::string& from, const std::string& to) {
  begin("rename", to);
  FileSystem::rename(from, to);
  record([&] {
    carry_contents(relative(from) + "/", relative(to) + "/");
    change(to, current_.at(relative(from)));
    change(from, nullptr);
  });
}

void SimulatedDisk::remove(const std::string& path) {
  begin("remove", path);
  FileSystem::remove(path);
  if (const std::lock_guard lock(entries_mutex_); !current_.contains(relative(path))) return;
  record([&] { change(path, nullptr); });
}

bool SimulatedDisk::make_directory(const std::string& path) {
  begin("make_directory", path);
  if (!FileSystem::make_directory(path)) return false;
  record([&] { change(path, std::make_shared<Image::mapped_type>()); });
  return true;
}

}  // namespace mstore::test
