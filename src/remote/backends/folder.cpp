#include "remote/backends/folder.hpp"

#include <algorithm>
#include <set>

#include "base/arithmetic.hpp"
#include "base/digest.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "os/file_lock.hpp"
#include "os/staged_file.hpp"

namespace mstore::remote {
namespace {

/// Under the lock, an object that changes is written here and renamed.
constexpr std::string_view next_name = ".next";
constexpr std::size_t folder_step = 2 << 20;

class FolderBackend final : public Backend {
 public:
  explicit FolderBackend(std::string path) : path_(std::move(path)) {}

  const std::string& location() const override { return path_; }
  void settle(const Call& call) override { call.context().file_system().sync_directory(path_); }

  Got get(const Call& call, const Get& request) override {
    call.count_request();
    const std::optional<os::File> file = open(request.key);
    if (!file) return {Got::Outcome::missing};
    const std::uint64_t size = file->status().size;
    if (request.fresh) {
      if (size > request.most_bytes)
        throw CorruptError(
            cat(quote(file->path()), " is damaged: it is over ", request.most_bytes, " bytes"));
      const std::string bytes = contents(*file);
      const std::string tag = tag_of(bytes);
      if (tag == request.unless_tag) return {Got::Outcome::unchanged, tag};
      request.receive(bytes_of(bytes));
      return {Got::Outcome::received, tag};
    }
    const ByteRange range = request.range.value_or(ByteRange{0, size});
    if (!fits(range.offset, range.length, size)) return {Got::Outcome::too_short};
    const std::size_t step = std::min<std::uint64_t>(folder_step / 8, range.length);
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(step);
    for (std::uint64_t done = 0; done < range.length; done += step) {
      const std::span part(memory.get(), std::min<std::uint64_t>(step, range.length - done));
      file->read(range.offset + done, part);
      request.receive(part);
      if (done % folder_step == 0) call.report();
    }
    return {};
  }

  /// Straight under its key, since nothing names it until it is whole, and gc knows it for litter.
  void put(const Call& call, const std::string& key, std::span<const std::byte> bytes,
           const std::function<void(std::int64_t)>& on_sent) override {
    call.count_request();
    os::FileSystem& disk = call.context().file_system();
    const std::string path = path_of(key);
    make_folder_for(disk, path);
    disk.remove(path);
    const os::File file = disk.create(path);
    try {
      for (std::size_t done = 0; done < bytes.size(); done += folder_step) {
        call.report();
        const auto part = bytes.subspan(done, std::min(folder_step, bytes.size() - done));
        disk.write_all(file, done, part);
        if (on_sent) on_sent(static_cast<std::int64_t>(part.size()));
      }
      disk.sync(file);
      disk.sync_directory(os::parent_of(path));
    } catch (...) {
      disk.remove_quietly(path);
      throw;
    }
  }

  std::optional<std::string> put_if(const Call& call, const std::string& key,
                                    std::span<const std::byte> bytes, const std::string& tag) override {
    call.count_request();
    os::FileSystem& disk = call.context().file_system();
    const std::string path = path_of(key);
    make_folder_for(disk, path);
    os::FileLock lock(path_ + "/.lock");
    lock.acquire(os::FileLock::Kind::exclusive, call.context(), "another writer of the remote");
    const std::optional<os::File> old = open(key);
    if ((old ? tag_of(contents(*old)) : "") != tag) return {};

    // A writer that was killed may have made a folder and not synced its name.
    disk.sync_directory(path_);
    const std::string next = cat(path_, "/", next_name);
    disk.remove(next);
    const os::File file = disk.create(next);
    disk.write_all(file, 0, bytes);
    disk.sync(file);
    if (!lock.is_intact()) return {};
    disk.rename(next, path);
    disk.sync_directory(os::parent_of(path));
    return tag_of(text_of(bytes));
  }

  void list(const Call& call, const std::string& folder,
            const std::function<void(const Listed&)>& visit) override {
    call.count_request();
    for (const std::string& name : os::list_directory(path_of(folder))) {
      const std::string key = cat(folder, "/", name);
      const std::optional<os::Status> found = os::status(path_of(key));
      if (found && found->is_regular()) visit({key, found->size});
    }
  }

  void remove(const Call& call, std::span<const std::string> keys) override {
    call.count_request();
    // A root that another writer has renamed but not synced may be why these can go.
    settle(call);
    for (const std::string& key : keys) {
      call.report();
      call.context().file_system().remove(path_of(key));
    }
  }

 private:
  std::string path_of(const std::string& key) const { return cat(path_, "/", key); }

  static std::string contents(const os::File& file) {
    std::string bytes(file.status().size, '\0');
    file.read(0, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }
  static std::string tag_of(std::string_view bytes) { return Digest::of(bytes_of(bytes)).hex(); }

  std::optional<os::File> open(const std::string& key) const {
    if (key == "root" && !os::status(path_of(key)).value_or(os::Status()).is_regular()) refuse_other_uses();
    return os::File::open_if_present(path_of(key));
  }

  /// A slip of the hand must not scatter objects among other files.
  void refuse_other_uses() const {
    if (const std::optional<os::Status> found = os::status(path_); found && !found->is_directory())
      throw FormatError(cat(quote(path_), " is a file, and a remote is a folder or a bucket"));
    if (os::status(path_of("format")) && os::status(path_of("arena"))) {
      throw FormatError(cat(quote(path_), " is a store, not a remote; use copy to move versions between ",
                            "stores, or push to a new folder"));
    }
    const std::set<std::string> ours = {"root",    "packs",  "manifests", "histories",
                                        "indexes", "probes", "lost+found"};
    for (const std::string& name : os::list_directory(path_)) {
      if (ours.contains(name) || name.starts_with('.')) continue;
      throw FormatError(cat(quote(path_), " is not a remote: it holds ", quote(name),
                            " and has no 'root' file; choose a new or empty folder"));
    }
  }

  static void make_folder_for(os::FileSystem& disk, const std::string& path) {
    if (!os::status(os::parent_of(path))) disk.make_directories(os::parent_of(path));
  }

  const std::string path_;
};

}  // namespace

std::shared_ptr<Backend> open_folder(const std::string& absolute_path) {
  return std::make_shared<FolderBackend>(absolute_path);
}

}  // namespace mstore::remote
