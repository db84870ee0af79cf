#include "transfer/scratch_copy.hpp"

#include <filesystem>

#include "os/file_lock.hpp"
#include "transfer/pull.hpp"

namespace mstore {

Snapshot pull_scratch_copy(const net::Call& call, remote::Client& client, const Ref& ref,
                           const std::string& folder) {
  call.context().file_system().make_directories(os::parent_of(folder));
  std::optional<os::FileLock> lock;
  // Whoever had it before has deleted its file.
  while (!lock || !lock->is_intact())
    lock.emplace(folder + ".lock").acquire(os::FileLock::Kind::exclusive, call.context(), "another download");
  const auto remove = [&](void*) {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
    std::filesystem::remove(lock->path(), ignored);
  };
  const std::unique_ptr<void, decltype(remove)> removal(&lock, remove);

  const StoreDirectory store(folder, call.context());
  // Under a name of its own, since a number in what was left may be another remote's.
  const PullOptions options{.name = Digest::random().hex()};
  Version version = pull_versions(call, client, {ref}, store, options).versions.at(0);
  return {version, open_snapshot(store, version.ref(), true).model};
}

}  // namespace mstore
