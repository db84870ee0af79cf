#include "transfer/host_cache.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <map>
#include <set>
#include <thread>

#include "base/report.hpp"
#include "base/text.hpp"
#include "os/file_lock.hpp"
#include "os/file_system.hpp"
#include "store/upkeep/gc.hpp"

namespace mstore {
namespace {

constexpr std::string_view cached_prefix = "broadcast/";
/// Every fill looks at every name, so their number has a cap as well.
constexpr std::size_t most_cached_models = 32;
constexpr int most_attempts = 3;

std::string default_cache() {
  const char* chosen = std::getenv("MSTORE_BROADCAST_CACHE");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return std::filesystem::temp_directory_path() / cat("mstore-broadcast-", ::geteuid());
}

struct stat examine(const std::string& path, int flags = 0) {
  struct stat found{};
  if (::fstatat(AT_FDCWD, path.c_str(), &found, flags) != 0) throw SystemError(errno, "examine", path);
  return found;
}

bool may_be_a_wipe(const Error& error) {
  if (const auto* system = dynamic_cast<const SystemError*>(&error)) return system->code() == ENOENT;
  return dynamic_cast<const NotFoundError*>(&error) != nullptr ||
         dynamic_cast<const ConflictError*>(&error) != nullptr ||
         dynamic_cast<const FormatError*>(&error) != nullptr;
}

/// Remembers the models that this process has hashed, until any file of their arena changes.
class Verified {
 public:
  explicit Verified(const std::string& store) : arena_(StoreDirectory(store).arena()) {
    for (const std::string& name : os::list_directory(arena_)) {
      const struct stat file = examine(cat(arena_, "/", name));
      state_ += cat(name, " ", file.st_size, " ", file.st_ctim.tv_sec, ".", file.st_ctim.tv_nsec, " ");
    }
  }

  bool contains(const std::string& id) const { return ids(*memory().lock()).contains(id); }
  void add(const std::string& id) const { ids(*memory().lock()).insert(id); }

 private:
  using ByArena = std::map<std::string, std::pair<std::string, std::set<std::string>>>;

  static Guarded<ByArena>& memory() {
    static auto* const by_arena = new Guarded<ByArena>;
    return *by_arena;
  }
  std::set<std::string>& ids(ByArena& by_arena) const {
    auto& known = by_arena[arena_];
    if (known.first != state_) known = {state_, {}};
    return known.second;
  }

  std::string arena_;
  std::string state_;
};

}  // namespace

HostCache::HostCache(const std::string& directory, std::uint64_t most_bytes)
    : store_(directory.empty() ? default_cache() : directory), most_bytes_(most_bytes) {}

Model HostCache::open(const std::string& id, const Supply& supply) const {
  for (int attempt = 1;; ++attempt) {
    try {
      make_private();
      const std::optional<Model> found = find(id);
      Model model = found ? *found : fill(id, supply);
      mark_used(id);
      return model;
    } catch (const Error& error) {
      if (attempt == most_attempts || !may_be_a_wipe(error)) throw;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
}

void HostCache::make_private() const {
  Context::begin().file_system().make_directories(os::parent_of(path()));
  if (::mkdir(path().c_str(), 0700) != 0 && errno != EEXIST) throw SystemError(errno, "create", path());
  const uid_t link_owner = examine(path(), AT_SYMLINK_NOFOLLOW).st_uid;
  if (examine(path()).st_uid != ::geteuid() || (link_owner != 0 && link_owner != ::geteuid()))
    throw ArgumentError(
        cat("the cache ", quote(path()), " belongs to another user; choose another cache_dir"));

  const auto open_to_others = [&] { return (examine(path()).st_mode & 0077) != 0; };
  if (!open_to_others()) return;
  if (os::list_directory(path()).empty() && ::chmod(path().c_str(), 0700) != 0)
    throw SystemError(errno, "protect", path());
  // Another worker may have closed it and begun to fill it meanwhile.
  if (open_to_others()) {
    throw ArgumentError(cat("the cache ", quote(path()),
                            " is open to other users; chmod it to 700, or choose a new directory"));
  }
}

std::optional<Model> HostCache::find(const std::string& id) const {
  try {
    const Verified verified(path());
    Model model = store_.open(cat(cached_prefix, id, "@", id), {Mode::private_, !verified.contains(id)});
    verified.add(id);
    return model;
  } catch (const CorruptError&) {
    return {};
  } catch (const Error& error) {
    if (!may_be_a_wipe(error)) throw;
    return {};
  }
}

Model HostCache::fill(const std::string& id, const Supply& supply) const {
  os::FileLock lock(path() + "/.filling");
  lock.acquire(os::FileLock::Kind::exclusive, Context::begin(), "another worker to fill the cache");
  if (const std::optional<Model> found = find(id)) return *found;
  // Before eviction, so that the chunks of older models can be reused.
  deliver(store_, cat(cached_prefix, id), id, supply);
  // The heap would keep the room of a parcel or two for as long as this worker lives.
  ::malloc_trim(0);
  mark_used(id);
  try {
    make_room_beside(id);
  } catch (const Error& error) {
    report_warning(cat("the cache ", quote(path()), " could not be trimmed: ", error.what()));
  }
  Verified(path()).add(id);
  return store_.open(cat(cached_prefix, id), {Mode::private_});
}

/// A file whose time is that of the model's last use. The dot keeps it from marking the folder as no store.
std::string HostCache::stamp(const std::string& id) const {
  return cat(path(), "/.used/", id);
}

void HostCache::mark_used(const std::string& id) const {
  const std::string name = stamp(id);
  Context::begin().file_system().make_directory(os::parent_of(name));
  // The kernel's own stamps are too coarse to order two uses.
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  const std::array times{now, now};
  const int descriptor = ::open(name.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (descriptor < 0) throw SystemError(errno, "create", name);
  const os::File file(descriptor, name);
  if (::futimens(descriptor, times.data()) != 0) throw SystemError(errno, "write", name);
}

/// Running tasks are safe, since their mappings outlive `remove` and `gc`.
void HostCache::make_room_beside(const std::string& id) const {
  std::vector<std::pair<std::int64_t, std::string>> others;
  for (const std::string& name : store_.names()) {
    const std::string other = name.starts_with(cached_prefix) ? name.substr(cached_prefix.size()) : "";
    if (other != id && Digest::parse(other))
      others.emplace_back(os::status(stamp(other)).value_or(os::Status()).modified, other);
  }
  std::ranges::sort(others, std::greater());
  // Joined, the models could no longer be freed one by one.
  const auto collect = [&] { collect_garbage(StoreDirectory(path()), {}, SmallSegments::leave); };
  // A worker that was killed while filling leaves its part there.
  if (!os::list_directory(StoreDirectory(path()).tmp()).empty()) collect();
  for (; !others.empty(); others.pop_back()) {
    if (others.size() < most_cached_models && store_.usage().stored_bytes <= most_bytes_) return;
    store_.remove(cat(cached_prefix, others.back().second), true);
    Context::begin().file_system().remove(stamp(others.back().second));
    collect();
  }
}

}  // namespace mstore
