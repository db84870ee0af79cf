#include "transfer/copy.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "store/commit.hpp"
#include "store/snapshot.hpp"
#include "transfer/numbering.hpp"
#include "transfer/transfer.hpp"

namespace mstore {
namespace {

class StoredChunks final : public ReadingSource {
 public:
  explicit StoredChunks(const StoredModel& model)
      : model_(model), shapes_(model.manifest().catalog().shapes()) {}

  std::string damage_to(const WantedChunk& chunk) const override {
    return model_.damage_to(record_of(chunk));
  }

 private:
  ChunkRecord record_of(const WantedChunk& chunk) const {
    return model_.chunk(chunk.number, shapes_[chunk.number]);
  }

  void read(const WantedChunk& chunk, std::span<std::byte> out) override {
    const ChunkRecord record = record_of(chunk);
    if (record.zero()) throw CorruptError(model_.damage_to(record));
    model_.segments()[record.segment].read(record.offset, out);
  }

  const StoredModel& model_;
  std::vector<ChunkShape> shapes_;
};

struct Request {
  /// Among the refs.
  std::size_t position;
  Commit commit;
  /// What stands for it in the destination.
  Commit copy;
};

/// One name of the source as it stood when the call began, and what is wanted of it.
struct NameToCopy {
  History history;
  std::vector<Request> requests;
};

class Copier {
 public:
  Copier(const StoreDirectory& source, const StoreDirectory& destination, std::size_t refs)
      : source_(source), transfer_(destination) {
    report.versions.resize(refs);
    report.moved_bytes_each.resize(refs);
  }

  void copy(NameToCopy& name) {
    History destination = History::read(transfer_.lock().store(), name.history.name());
    const std::vector<Commit> found = destination.commits();
    const CopyNumbering numbering(name.history.commits(), found);
    std::ranges::stable_sort(name.requests, {},
                             [&](const Request& request) { return numbering.rank(request.commit); });

    std::optional<Digest> previous = destination.newest_id();
    const std::span<Request> requests = name.requests;
    std::size_t past_older = requests.size();
    while (past_older > 0 && !numbering.is_older(requests[past_older - 1].commit)) --past_older;
    for (std::size_t first = 0, end = 0; end < requests.size();) {
      Request& request = requests[end++];
      receive(name.history, request, std::exchange(previous, request.commit.id));
      // A commit rewrites the history, so a long one takes several versions at a time. Older versions wait
      // for each other, so that the newest is put back on top of them only once.
      const bool worth_a_commit = end - first > destination.size() / 64;
      if (end < requests.size() && (!worth_a_commit || end < past_older)) continue;
      destination = commit(name.history, found, requests.subspan(first, end - first));
      first = end;
    }
    // Only now, since a later version may have taken an earlier one's tag.
    std::vector<Commit> copies;
    for (const Request& request : requests) copies.push_back(request.copy);
    std::vector<Version> versions = destination.versions(copies);
    for (std::size_t i = 0; i < requests.size(); ++i)
      report.versions[requests[i].position] = std::move(versions[i]);
  }

  TransferReport report;

 private:
  void receive(const History& history, Request& request, const std::optional<Digest>& previous) {
    const std::string ref = cat(history.name(), ":v", request.commit.number);
    std::shared_ptr<const StoredModel> model = open_by_id(source_, request.commit.id, true, ref);
    // This tells a version that has just been removed from one that is damaged.
    if (!model || model->lost_segment() != nullptr) model = open_snapshot(source_, ref, true).model;
    StoredChunks chunks(*model);
    const Transfer::Receipt receipt = transfer_.receive(model->manifest().catalog(), chunks, previous);
    request.commit.bytes_added = receipt.bytes_added;
    report.moved_bytes += report.moved_bytes_each[request.position] = receipt.moved_bytes;
    add_saturating(report.logical_bytes, model->description().logical_bytes());
  }

  /// Returns the destination's history. `found` is what that was when the call began.
  History commit(History& source, std::span<const Commit> found, std::span<Request> requests) {
    const StoreDirectory& store = transfer_.lock().store();
    store.context().report({"committing"});
    HistoryUpdate update(transfer_.lock(), source.name());
    History& history = update.history();
    std::vector<Commit> arrivals;
    for (const Request& request : requests) arrivals.push_back(request.commit);
    History now = History::read(source_, source.name());
    const std::vector<Commit> commits = with_later_commits(source, now);
    const CopyNumbering::Outcome outcome = CopyNumbering(commits, found).enter(history, arrivals);

    const std::size_t moved_before = report.moved_tags.size();
    const std::vector<Version> originals = source.versions(arrivals);
    for (std::size_t i = 0; i < arrivals.size(); ++i) {
      requests[i].copy = outcome.commits[i];
      for (const std::string& tag : originals[i].tags) {
        if (history.set_tag(tag, outcome.commits[i].number))
          report.moved_tags.push_back(cat(source.name(), ":", tag));
      }
    }
    if (!outcome.added.empty() || report.moved_tags.size() > moved_before) {
      update.write(outcome.added);
    } else {
      // The history may be that of a copy that was killed before this sync.
      store.file_system().sync_directory(store.refs());
    }
    return std::move(history);
  }

  const StoreDirectory& source_;
  Transfer transfer_;
};

}  // namespace

TransferReport copy_versions(const StoreDirectory& source, const std::vector<Ref>& refs,
                             const StoreDirectory& destination) {
  if (refs.empty()) return {};
  // A mistyped ref stops the copy before anything is sent.
  std::map<std::string, NameToCopy> names;
  for (std::size_t i = 0; i < refs.size(); ++i) {
    const ParsedRef parsed = parse_ref(refs[i].text());
    if (names.empty()) source.require();
    if (!names.contains(parsed.name))
      names.emplace(parsed.name, NameToCopy{History::read(source, parsed.name)})
          .first->second.history.commits();
    NameToCopy& name = names.at(parsed.name);
    name.requests.push_back({i, name.history.find(parsed)});
  }
  Copier copier(source, destination, refs.size());
  for (auto& name : names) copier.copy(name.second);
  return std::move(copier.report);
}

}  // namespace mstore
