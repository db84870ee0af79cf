#include "store/transaction.hpp"

#include "base/text.hpp"

namespace mstore {

void check_commit(const std::string& name, const CommitOptions& options) {
  check_name(name);
  for (const std::string& tag : options.tags) check_tag(tag);
}

Transaction::Transaction(ChangeLock& lock, std::string name, CommitOptions options)
    : lock_(lock),
      name_(std::move(name)),
      options_(std::move(options)),
      ingest_(lock.store(), options_.direct) {
  if (options_.expect.number) check_expectation(History::read(lock.store(), name_));
}

void Transaction::check_expectation(const History& history) const {
  const Expect& expected = options_.expect;
  if (!expected.number) return;
  const Commit newest = history.size() > 0 ? history.at(history.size() - 1) : Commit();
  if (newest.number == *expected.number && (expected.id.empty() || expected.id == newest.id.hex())) return;
  const auto describe = [](std::uint64_t number, const std::string& id) {
    return number == 0 ? std::string("no version") : cat("v", number, " (", id.substr(0, 12), ")");
  };
  const std::string complaint =
      *expected.number == 0
          ? " already exists, at "
          : cat(" was expected to be at ", describe(*expected.number, expected.id), " and is at ");
  throw ConflictError(cat(quote(name_), " in ", quote(lock_.store().root()), complaint,
                          describe(newest.number, newest.id.hex()), "; nothing was saved"));
}

Version Transaction::commit(const Description& description) {
  const PlacedChunks& chunks = ingest_.finish(name_);
  const Catalog catalog = Catalog::of(description, chunks.digests);
  // Past this, the monitor can stop the save only while it waits or compares.
  lock_.store().context().report({"committing"});

  HistoryUpdate update(lock_, name_);
  History& history = update.history();
  check_expectation(history);
  const Commit commit = history.append(catalog.id, commit_time(), ingest_.bytes_added());
  for (const std::string& tag : options_.tags) history.set_tag(tag, commit.number);

  std::future<void> indexing = ingest_.publish();
  commit_model(lock_, catalog, chunks.places);
  update.write({&commit, 1});
  indexing.wait();
  return history.version(commit);
}

}  // namespace mstore
