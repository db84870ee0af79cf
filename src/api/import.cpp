#include <optional>

#include "api/sources.hpp"
#include "hub/hub.hpp"
#include "mstore/store.hpp"
#include "store/transaction.hpp"
#include "tree/edit.hpp"

namespace mstore {
namespace {

Version commit_imported(ChangeLock& lock, const Model& model, const std::string& name,
                        const CommitOptions& options) {
  Transaction transaction(lock, name, options);
  transaction.ingest().write(storages_of(*ModelAccess::source(model)));
  return transaction.commit(ModelAccess::source(model)->description());
}

Version import_from_hub(const StoreDirectory& store, const std::string& address, const std::string& name,
                        const Globs& select, const CommitOptions& options, const ImportOptions& taking) {
  // It keeps gc from the downloads.
  std::optional<ChangeLock> lock;
  const auto workspace = [&] {
    const Transaction fails_early(lock.emplace(store), name, options);
    return store.tmp();
  };
  Version version;
  hub::with_snapshot(store.context(), address, select, taking, workspace, [&](const hub::Snapshot& snapshot) {
    ImportOptions rest{{}, taking.subtree, snapshot.metadata};
    set_members(rest.metadata, taking.metadata);
    version = commit_imported(*lock, open_to_copy(snapshot.folder, snapshot.select, rest), name, options);
  });
  return version;
}

}  // namespace

Version Store::import_model(const std::filesystem::path& source, const std::string& name, const Globs& select,
                            const CommitOptions& options, const ImportOptions& taking) const {
  check_commit(name, options);
  if (hub::is_address(source.native()))
    return import_from_hub(StoreDirectory(path_), source, name, select, options, taking);
  const Model model = open_to_copy(source, select, taking);
  ChangeLock lock{StoreDirectory(path_)};
  return commit_imported(lock, model, name, options);
}

}  // namespace mstore
