#include "transfer/capped_store.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <filesystem>
#include <thread>
#include <tuple>

#include "base/report.hpp"
#include "base/text.hpp"
#include "os/file_lock.hpp"
#include "os/small_file.hpp"
#include "store/checkouts.hpp"
#include "store/commit.hpp"
#include "store/upkeep/gc.hpp"

namespace mstore {
namespace {

constexpr int most_attempts_at_a_cache = 3;
/// A cache leaves this much of its disk free, or a twentieth of a small one.
constexpr std::uint64_t disk_reserve = 1 << 30;

struct FolderSize {
  std::uint64_t bytes = 0;
  /// Empty if it holds no file.
  std::optional<std::int64_t> last_change;

  explicit FolderSize(const std::string& folder) {
    for (const std::string& name : os::list_directory(folder)) {
      const std::optional<os::Status> file = os::status(cat(folder, "/", name));
      if (!file || !file->is_regular()) continue;
      bytes += file->size;
      last_change = std::max(last_change.value_or(0), file->modified);
    }
  }
};

}  // namespace

bool may_be_a_wipe(const Error& error) {
  if (const auto* system = dynamic_cast<const SystemError*>(&error)) return system->code() == ENOENT;
  return dynamic_cast<const NotFoundError*>(&error) != nullptr ||
         dynamic_cast<const ConflictError*>(&error) != nullptr ||
         dynamic_cast<const FormatError*>(&error) != nullptr;
}

void pause_or_rethrow(int attempt, bool is_passing) {
  if (attempt == most_attempts_at_a_cache || !is_passing) throw;
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
}

void CappedStore::alone(const std::function<void()>& work, const std::function<bool()>& is_needless) const {
  os::FileLock lock(store_.root() + "/.filling");
  bool held = false;
  unsigned polls = 0;
  const auto ready = [&] {
    held = lock.try_acquire(os::FileLock::Kind::exclusive);
    return held || (is_needless && ++polls % 8 == 0 && is_needless());
  };
  lock.wait_until(ready, store_.context(), "another worker to fill the cache");
  if (held) work();
}

Model CappedStore::find_or_fill(const std::function<std::optional<Model>()>& find,
                                const std::function<Model()>& fill,
                                const std::function<bool()>& has_come) const {
  // One that is there and damaged will not come.
  const bool may_come = has_come && !has_come();
  std::optional<Model> model = find();
  const auto fill_if_missing = [&] {
    model = find();
    if (!model) model = fill();
    // Before the next filler chooses what to evict.
    mark_used(model->id());
  };
  // The lock's next holder may be busy with another model for long.
  if (!model && may_come) alone(fill_if_missing, has_come);
  if (!model) model = find();
  if (!model) alone(fill_if_missing);
  mark_used(model.value().id());
  return model.value();
}

std::string CappedStore::stamp(const std::string& id) const {
  return cat(store_.root(), "/.used/", id);
}

void CappedStore::mark_used(const std::string& id) const {
  const std::string name = stamp(id);
  // The kernel's own stamps are too coarse to order two uses, but are all that another user may set.
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  const std::array times{now, now};
  if (::utimensat(AT_FDCWD, name.c_str(), times.data(), 0) == 0) return;
  if (::utimensat(AT_FDCWD, name.c_str(), nullptr, 0) == 0 || errno != ENOENT) return;
  ::mkdir(os::parent_of(name).c_str(), 0777);
  const os::File file(::open(name.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666), name);
  if (file.descriptor() >= 0) ::futimens(file.descriptor(), times.data());
}

void CappedStore::make_room_for(const Catalog& catalog, const std::string& title,
                                const std::optional<Digest>& base) const {
  Goal goal{cap_.bytes, catalog.id, base, chunk_lengths(catalog)};
  std::uint64_t needed = 0;
  for (const auto& chunk : goal.incoming) needed += chunk.second;
  if (needed > cap_.bytes) {
    throw UnsupportedError(cat(quote(title), " takes ", needed, " bytes, which is larger than the cap of ",
                               cap_.bytes, " on the cache ", quote(store_.root()),
                               "; raise max_bytes, or load only some tensors from the remote"));
  }

  // The room is there still, and gc would take what the last attempt brought.
  const std::string purpose = cat(catalog.id.hex(), " ", cap_.bytes);
  if (os::read_small_file(fetching_note()) == purpose) return;

  goal.bytes = limit_for(needed, quote(title));
  goal.litter = FolderSize(store_.tmp()).bytes;
  reach(goal, false);
  os::replace_small_file(store_.file_system(), fetching_note(), purpose);
}

void CappedStore::make_room_beside(const Digest& kept, std::uint64_t bytes) const {
  const std::uint64_t limit = limit_for(bytes, "a checkout");
  reach({.bytes = limit - std::min(limit, bytes), .kept = kept}, false);
}

std::uint64_t CappedStore::held_bytes() const {
  return FolderSize(store_.arena()).bytes + Checkouts(store_.checkouts(), store_.context()).total_size();
}

/// The cap, or less on a disk that is nearly full. It refuses what would not fit there even alone.
std::uint64_t CappedStore::limit_for(std::uint64_t needed, const std::string& what) const {
  std::error_code unknown;
  const std::filesystem::space_info disk = std::filesystem::space(store_.root(), unknown);
  if (unknown || disk.capacity == 0) return cap_.bytes;
  const std::uint64_t room = disk.available + held_bytes() + FolderSize(store_.tmp()).bytes;
  if (needed > room)
    throw SystemError(ENOSPC, cat("fit the ", needed, " bytes of ", what, " into"), store_.root());
  return std::min(cap_.bytes, room - std::min({disk.capacity / 20, disk_reserve, room - needed}));
}

void CappedStore::trim_around(const Digest& kept, const std::optional<Digest>& base) const {
  try {
    store_.file_system().remove(fetching_note());
    const FolderSize temporary(store_.tmp());
    const std::chrono::nanoseconds age(commit_time() - temporary.last_change.value_or(0));
    reach({.bytes = cap_.bytes, .kept = kept, .base = base, .litter = temporary.bytes},
          temporary.last_change && std::chrono::abs(age) >= cap_.patience);
  } catch (const Error& error) {
    report_warning(cat("the cache ", quote(store_.root()), " could not be trimmed: ", error.what()));
  }
}

void CappedStore::reach(const Goal& goal, bool must_sweep) const {
  std::uint64_t at_most = held_bytes() + goal.litter;
  for (const auto& chunk : goal.incoming) at_most += chunk.second;
  if (!must_sweep && at_most <= goal.bytes && store_.name_hashes().size() <= cap_.models) return;

  // A second round is for segments that gc could not rewrite, as on a full disk.
  for (const bool may_squeeze : {true, false}) {
    Inventory inventory(store_, goal.incoming);
    std::vector<Digest> order = victims(inventory, goal);
    const auto is_crowded = [&] { return order.size() >= cap_.models; };
    const bool must_collect = may_squeeze && (must_sweep || inventory.bytes_now() + goal.litter > goal.bytes);
    if (!must_collect && !is_crowded() && (inventory.bytes_now() <= goal.bytes || order.empty())) return;

    std::map<Digest, Inventory::Entry> doomed;
    for (const auto& [id, entry] : inventory.models()) {
      if (entry.broken) doomed[id] = entry;
    }
    const auto bytes = [&] { return may_squeeze ? inventory.live_bytes() : inventory.bytes_after_gc(); };
    for (; !order.empty() && (is_crowded() || bytes() > goal.bytes); order.pop_back()) {
      doomed[order.back()] = inventory.models().at(order.back());
      inventory.forget(order.back());
    }
    evict(doomed, inventory);
    // Joined, the models could no longer be freed one by one.
    collect_garbage(store_, {}, SmallSegments::leave, inventory.segments_to_squeeze(goal.bytes));
    if (held_bytes() + inventory.missing_bytes() <= goal.bytes) return;
  }
}

/// The first to go is last.
std::vector<Digest> CappedStore::victims(const Inventory& inventory, const Goal& goal) const {
  std::vector<std::tuple<bool, std::int64_t, Digest>> ranked;
  for (const auto& [id, entry] : inventory.models()) {
    const bool ours = std::ranges::all_of(
        entry.names, [&](const std::string& name) { return name.starts_with(cap_.prefix); });
    if (ours && !entry.broken && id != goal.kept)
      ranked.emplace_back(id == goal.base, os::status(stamp(id.hex())).value_or(os::Status()).modified, id);
  }
  std::ranges::sort(ranked, std::greater());
  std::vector<Digest> order;
  for (const auto& model : ranked) order.push_back(std::get<Digest>(model));
  return order;
}

void CappedStore::evict(const std::map<Digest, Inventory::Entry>& doomed, const Inventory& inventory) const {
  // With its name unknown, a history is ours only if all are.
  if (cap_.prefix.empty()) {
    for (const std::string& path : inventory.broken_histories()) store_.file_system().remove(path);
  }
  std::set<std::string> names;
  for (const auto& model : doomed) names.insert(model.second.names.begin(), model.second.names.end());
  for (const std::string& name : names) {
    if (name.starts_with(cap_.prefix))
      erase(name, [&](const Commit& commit) { return doomed.contains(commit.id); });
  }
  for (const auto& model : doomed) store_.file_system().remove(stamp(model.first.hex()));
}

void CappedStore::erase(const std::string& name, const std::function<bool(const Commit&)>& is_doomed) const {
  ChangeLock lock(store_);
  HistoryUpdate update(lock, name);
  std::vector<Commit> doomed;
  std::ranges::copy_if(update.history().commits(), std::back_inserter(doomed), is_doomed);
  update.history().erase(doomed);
  // An empty history would cost every later fill a look.
  if (update.history().size() == 0)
    return store_.file_system().remove(store_.history(StoreDirectory::hash_of(name)));
  update.write();
}

}  // namespace mstore
