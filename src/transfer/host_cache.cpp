#include "transfer/host_cache.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <set>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "os/file_system.hpp"
#include "transfer/cache_notes.hpp"
#include "transfer/capped_store.hpp"

namespace mstore {
namespace {

constexpr std::string_view cached_prefix = "broadcast/";
/// Every fill looks at every name, so their number has a cap as well.
constexpr std::size_t most_cached_models = 32;

std::string default_cache() {
  if (std::string chosen = environment_variable("MSTORE_BROADCAST_CACHE"); !chosen.empty()) return chosen;
  return std::filesystem::temp_directory_path() / cat("mstore-broadcast-", ::geteuid());
}

struct stat examine(const std::string& path, int flags = 0) {
  struct stat found{};
  if (::fstatat(AT_FDCWD, path.c_str(), &found, flags) != 0) throw SystemError(errno, "examine", path);
  return found;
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
  const CappedStore capped(StoreDirectory(path()),
                           {most_bytes_, most_cached_models, std::string(cached_prefix)});
  const auto fill = [&] {
    // Before eviction, so that the chunks of older models can be reused.
    deliver(store_, cat(cached_prefix, id), id, supply);
    // The heap would keep the room of a parcel or two for as long as this worker lives.
    ::malloc_trim(0);
    capped.trim_around(Digest::parse(id).value());
    Verified(path()).add(id);
    return store_.open(cat(cached_prefix, id), {Mode::private_});
  };
  const auto attempt = [&] {
    make_private();
    return capped.find_or_fill([&] { return find(id); }, fill);
  };
  return persisting(attempt, may_be_a_wipe);
}

std::string HostCache::folder_for(const std::string& location) const {
  make_private();
  return cat(path(), "/.remotes/", cache_folder_name(location));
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

}  // namespace mstore
