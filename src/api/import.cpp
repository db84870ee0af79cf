#include "api/sources.hpp"
#include "mstore/store.hpp"
#include "store/transaction.hpp"

namespace mstore {

Version Store::import_model(const std::filesystem::path& source, const std::string& name, const Globs& select,
                            const CommitOptions& options) const {
  check_commit(name, options);
  const Model model = open_to_copy(source, select);
  ChangeLock lock{StoreDirectory(path_)};
  Transaction transaction(lock, name, options);
  transaction.ingest().write(storages_of(*ModelAccess::source(model)));
  return transaction.commit(ModelAccess::source(model)->description());
}

}  // namespace mstore
