#include "store/transaction.hpp"

#include <algorithm>
#include <future>

#include "base/report.hpp"
#include "base/text.hpp"
#include "model/model_id.hpp"
#include "os/file_system.hpp"
#include "store/snapshot.hpp"

namespace mstore {

void check_commit(const std::string& name, const CommitOptions& options) {
  check_name(name);
  for (const std::string& tag : options.tags) check_tag(tag);
}

Transaction::Transaction(const StoreDirectory& store, std::string name, CommitOptions options)
    : store_(store),
      name_(std::move(name)),
      options_(std::move(options)),
      lock_(store),
      index_(store),
      chunks_(*this) {
  if (options_.expect.number) check_expectation(History::read(store_, name_));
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
  throw ConflictError(cat(quote(name_), " in ", quote(store_.root()), complaint,
                          describe(newest.number, newest.id.hex()), "; nothing was saved"));
}

Location Transaction::append(const Digest& digest, std::span<const std::byte> bytes, std::uint64_t alignment,
                             bool lent, std::uint64_t more) {
  // A short remainder stays in the same segment.
  const std::uint64_t filled = segments_.empty() ? 0 : segments_.back()->body()->size();
  const bool full = filled >= store_.context().segment_size() &&
                    filled + bytes.size() + more > store_.context().segment_size() / 16 * 17;
  if (full) segments_.back()->finish();
  if (full || segments_.empty()) {
    const Digest id = Digest::random();
    segments_.push_back(std::make_unique<SegmentWriter>(id, store_.stage(store_.segment(id))));
  }
  SegmentWriter& segment = *segments_.back();
  segment.body()->expect(bytes.size() + more);
  return {segment.id(), segment.append(digest, bytes, alignment, lent)};
}

void Transaction::settle() {
  if (!segments_.empty()) segments_.back()->body()->settle();
}

void Transaction::read_back(const Location& location, std::span<std::byte> out) {
  SegmentWriter& segment = **std::ranges::find(segments_, location.segment, &SegmentWriter::id);
  if (segment.body() != nullptr) return segment.body()->read(location.offset, out);
  segment.staged().file().read(location.offset, out);
}

std::vector<std::optional<Location>> Transaction::find(std::span<const Digest> digests) {
  return index_.find(digests);
}

Segment Transaction::open_segment(const Digest& id) {
  try {
    return Segment::open(store_.segment(id), id);
  } catch (const Error& error) {
    return {{}, {}, error.what()};
  }
}

Commit Transaction::add_version(History& history, const Digest& id,
                                const std::optional<Commit>& original) const {
  if (!original) {
    const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
    return history.append(id, now.count(), chunks_.bytes_added());
  }
  for (const Commit& commit : history.commits()) {
    if (commit.id == id && commit.created == original->created) return commit;
  }
  return history.append(id, original->created, chunks_.bytes_added());
}

Version Transaction::commit(const Description& description, const std::optional<Commit>& original) {
  const Digest id = model_id(description, chunks_.placement().chunk_digests);
  if (!segments_.empty()) segments_.back()->finish();
  // Only now, so that no segment's flush holds up the writing of the next.
  for (const auto& segment : segments_) segment->staged().sync();
  // The last moment at which the monitor can stop the save.
  report_progress({"committing"});

  const NameLock name_lock(store_, name_);
  History history = History::read(store_, name_);
  check_expectation(history);
  if (history.is_new()) store_.sync_root();
  const Commit commit = add_version(history, id, original);
  for (const std::string& tag : options_.tags) history.set_tag(tag, commit.number);

  std::future<void> indexing;
  if (!segments_.empty()) {
    const std::int64_t before = index_.arena_stamp();
    for (const auto& segment : segments_) segment->staged().publish();
    const auto policy = segments_[0]->chunks().size() > 1000 ? std::launch::async : std::launch::deferred;
    indexing = std::async(
        policy, [this, before, after = index_.arena_stamp()] { index_.record(segments_, before, after); });
  }
  // Even with no new segment: an old one may be another writer's, and not synced yet.
  store_.file_system().sync_directory(store_.arena());
  write_manifest(store_, id, description, chunks_.placement());
  store_.file_system().sync_directory(store_.manifests());
  history.write();
  if (indexing.valid()) indexing.wait();
  return history.version(commit);
}

}  // namespace mstore
