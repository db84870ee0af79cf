#include "store/checkouts.hpp"

#include <unistd.h>

#include <cerrno>
#include <sstream>

#include "base/report.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "os/file_lock.hpp"
#include "os/folder_tree.hpp"

namespace mstore {
namespace {

std::string unfinished(const std::string& folder) {
  return folder + ".part";
}

std::string contents_of(const std::string& folder) {
  return folder + "/contents";
}

class CheckoutLock {
 public:
  explicit CheckoutLock(const std::string& folder) : lock_(path_for(folder)) {}
  CheckoutLock(const CheckoutLock&) = delete;
  CheckoutLock& operator=(const CheckoutLock&) = delete;
  ~CheckoutLock() {
    // While it is held, so that whoever gets this file next finds it removed, and starts again.
    if (held_) ::unlink(lock_.path().c_str());
  }

  static std::string path_for(const std::string& folder) { return folder + ".lock"; }

  bool try_acquire() { return held_ = lock_.try_acquire(os::FileLock::Kind::exclusive); }
  void acquire(const Context& context) {
    lock_.wait_until([&] { return try_acquire(); }, context, "another process to make this checkout");
  }

 private:
  os::FileLock lock_;
  bool held_ = false;
};

/// A purge of old files may have taken some. `contents` has "SIZE PATH" for each, ended by a zero byte, and
/// then one more zero byte.
bool is_whole_checkout(const std::string& folder) {
  const std::optional<os::File> file = os::File::open_if_present(contents_of(folder));
  if (!file) return false;
  std::string text(file->status().size, '\0');
  file->read(0, std::as_writable_bytes(std::span(text)));
  std::istringstream entries(text);
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry.empty()) return true;
    const std::string name = entry.substr(entry.find(' ') + 1);
    const std::optional<os::Status> found = os::status(cat(folder, "/", name));
    if (!found || entry != cat(found->size, " ", name)) return false;
  }
  return false;
}

/// The `ID.FORMAT` of everything in `root`, with its id. Other names are not ours.
std::map<std::string, Digest> checkouts_in(const std::string& root) {
  std::map<std::string, Digest> found;
  for (const std::string& name : os::list_directory(root)) {
    const std::size_t dot = name.find('.');
    const std::optional<Digest> id = Digest::parse(name.substr(0, dot));
    if (id && dot != std::string::npos)
      found.emplace(cat(root, "/", name.substr(0, name.find('.', dot + 1))), *id);
  }
  return found;
}

}  // namespace

std::string Checkouts::obtain(const Digest& id, const std::string& format, const Write& write) const {
  std::string folder = cat(root_, "/", id.hex(), ".", format);
  if (is_whole_checkout(folder)) return folder;
  std::optional<CheckoutLock> lock;
  try {
    context_.file_system().make_directories(root_);
    lock.emplace(folder);
  } catch (const SystemError& error) {
    if (error.code() != EACCES && error.code() != EROFS) throw;
    throw UnsupportedError(cat("a checkout needs a folder that it may write (", error.what(),
                               "); name another as cache_dir, or --cache-dir"));
  }
  lock->acquire(context_);
  if (!is_whole_checkout(folder)) make(folder, write);
  return folder;
}

void Checkouts::make(const std::string& folder, const Write& write) const {
  os::FileSystem& file_system = context_.file_system();
  const std::string part = unfinished(folder);
  discard(folder);
  try {
    file_system.make_directory(part);
    std::string contents;
    for (const std::string& path : write(part))
      contents += cat(os::File::open(path).status().size, " ", path.substr(part.size() + 1)) + '\0';
    const os::File file = file_system.create(contents_of(part));
    file_system.write_all(file, 0, bytes_of(contents + '\0'));
    // The export has synced its own files. Whatever else a power cut loses shows, and is made again.
    os::make_read_only(part);
    file_system.rename(part, folder);
  } catch (...) {
    try {
      os::remove_tree(file_system, part);
    } catch (const SystemError&) {
      // The next checkout or gc removes it.
    }
    throw;
  }
}

void Checkouts::discard(const std::string& folder) const {
  os::FileSystem& file_system = context_.file_system();
  os::remove_tree(file_system, unfinished(folder));
  if (!os::status(folder)) return;
  file_system.rename(folder, unfinished(folder));
  os::remove_tree(file_system, unfinished(folder));
}

std::map<Digest, std::uint64_t> Checkouts::sizes() const {
  std::map<Digest, std::uint64_t> all;
  for (const auto& [folder, id] : checkouts_in(root_))
    all[id] += os::tree_size(folder) + os::tree_size(unfinished(folder));
  return all;
}

std::uint64_t Checkouts::total_size() const {
  std::uint64_t total = 0;
  for (const auto& model : sizes()) total += model.second;
  return total;
}

std::uint64_t Checkouts::sweep(const IsLive& is_live, bool dry_run) const {
  std::uint64_t freed = 0;
  for (const auto& [folder, id] : checkouts_in(root_)) {
    try {
      freed += sweep_one(folder, is_live(id), dry_run);
    } catch (const SystemError& error) {
      // Only the user who made it can make it writable again.
      if (error.code() != EACCES && error.code() != EPERM && error.code() != EROFS) throw;
      if (!dry_run) report_warning(cat("gc left a checkout for its owner to collect: ", error.what()));
    }
  }
  return freed;
}

std::uint64_t Checkouts::sweep_one(const std::string& folder, bool is_live, bool dry_run) const {
  const bool has_lock_file = os::status(CheckoutLock::path_for(folder)).has_value();
  if (is_live && !has_lock_file && !os::status(unfinished(folder))) return 0;
  const auto size = [&] { return os::tree_size(unfinished(folder)) + (is_live ? 0 : os::tree_size(folder)); };
  if (dry_run) {
    const bool in_use =
        has_lock_file &&
        !os::FileLock(CheckoutLock::path_for(folder)).try_acquire(os::FileLock::Kind::exclusive);
    return in_use ? 0 : size();
  }
  CheckoutLock lock(folder);
  if (!lock.try_acquire()) return 0;
  const std::uint64_t freed = size();
  is_live ? os::remove_tree(context_.file_system(), unfinished(folder)) : discard(folder);
  return freed;
}

}  // namespace mstore
