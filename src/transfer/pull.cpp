#include "transfer/pull.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.hpp"
#include "remote/remote_model.hpp"
#include "store/commit.hpp"
#include "store/seal.hpp"
#include "store/snapshot.hpp"
#include "transfer/remote_notes.hpp"
#include "transfer/requests.hpp"
#include "transfer/transfer.hpp"

namespace mstore {
namespace {

/// A store's chunks, as bases of deltas.
class StoreBases final : public remote::LocalChunks {
 public:
  explicit StoreBases(HeldChunks& held) : held_(held) {}

  std::vector<bool> holds(std::span<const Digest> digests) override {
    const std::vector<std::optional<Location>> hints = held_.index().find(digests);
    std::vector<bool> found(digests.size());
    for (std::size_t i = 0; i < digests.size(); ++i) {
      if (const std::optional<Location>& hint = hints[i]) places_[digests[i]] = *hint;
      found[i] = hints[i].has_value();
    }
    return found;
  }

  bool read(const Digest& digest, std::span<std::byte> out) override {
    const Location& place = places_.at(digest);
    return held_.segments().get(place.segment)->read_sound(place.offset, digest, out);
  }

 private:
  HeldChunks& held_;
  std::unordered_map<Digest, Location> places_;
};

class RemoteChunks final : public ChunkSource {
 public:
  RemoteChunks(const net::Call& call, const remote::RemoteModel& model, HeldChunks& held, bool follows)
      : call_(call), model_(model), bases_(held), follows_(follows) {}

  void fetch(std::span<const WantedChunk> wanted, ChunkReceiver& receiver) override {
    std::vector<std::size_t> numbers;
    numbers.reserve(wanted.size());
    for (const WantedChunk& chunk : wanted) numbers.push_back(chunk.number);
    const auto take = [&](std::size_t i, std::span<const std::byte> bytes) {
      receiver.take(std::array{ArrivingChunk{i, bytes}});
      return true;
    };
    moved_bytes += model_.fetch(call_, {numbers, take, &bases_, follows_});
  }

  std::string damage_to(const WantedChunk& chunk) const override {
    return cat(quote(model_.manifest().catalog.description.origin), " is damaged: it gives the digest ",
               chunk.digest.hex(), " to a chunk that has another; nothing was pulled");
  }

  std::uint64_t moved_bytes = 0;

 private:
  const net::Call& call_;
  const remote::RemoteModel& model_;
  StoreBases bases_;
  bool follows_;
};

/// One name of the remote as one root had it, and what is wanted of it.
struct NameToPull {
  std::string local_name;
  remote::RemoteHistory history;
  NameRequests requests;
  /// The store's, from before the root was read.
  std::map<std::string, std::uint64_t> tags_before;
};

class Puller {
 public:
  Puller(const net::Call& call, remote::Client& client, const StoreDirectory& store,
         const PullOptions& options, const BeforeFetching& before_fetching)
      : call_(call), client_(client), store_(store), options_(options), before_fetching_(before_fetching) {}

  /// Before the root is read.
  void note_tags(const std::vector<RefsOfName>& names) {
    if (!store_.exists()) return;
    for (const RefsOfName& refs : names)
      tags_before_[refs.name] = History::read(store_, options_.name.value_or(refs.name)).tags();
  }

  /// Repeated, it goes on from what it has done.
  void pull(const remote::Root& root, const std::vector<RefsOfName>& names) {
    // A mistyped ref or a taken number stops the pull before anything is fetched.
    std::vector<NameToPull> all;
    for (const RefsOfName& refs : names) {
      remote::RemoteHistory history = client_.require_history(call_, root, refs.name);
      NameRequests requests = find_requests(history.versions, refs, options_.all,
                                            [&](const ParsedRef& ref) { return history.unsealed(ref); });
      const NameToPull& name = all.emplace_back(options_.name.value_or(refs.name), std::move(history),
                                                std::move(requests), tags_before_[refs.name]);
      if (!store_.exists()) continue;
      const History local = History::read(store_, name.local_name);
      for (const Commit& commit : name.requests.commits) holder_of(local, name, commit);
    }
    tally.begin_again();
    for (NameToPull& name : all) pull_name(name);
  }

  void pull_on_top(remote::RemoteHistory history, std::uint64_t counter) {
    NameToPull name{history.versions.name(), std::move(history)};
    Commit commit = name.history.versions.commits().back();
    const std::vector<std::string> tags = name.history.versions.version(commit).tags;
    receive(name, commit, {},
            store_.exists() ? History::read(store_, name.local_name).newest_id() : std::nullopt);
    store_.context().report({"committing"});
    HistoryUpdate update(transfer().lock(), name.local_name);
    History& local = update.history();
    // Another rank on this host has done it, and its job may be running by now.
    if (local.counter() != counter) return;
    local.reserve_numbers(commit.number - 1);
    commit = local.append(commit.id, commit.created, commit.bytes_added);
    for (const std::string& tag : tags) local.set_tag(tag, commit.number);
    update.write({&commit, 1});
  }

  TransferTally tally;

 private:
  /// The same model under the same number, if the store has it. Throws if it has another there.
  std::optional<Commit> holder_of(const History& local, const NameToPull& name, const Commit& commit) const {
    const std::optional<Commit> held = local.numbered(commit.number);
    if (!held || held->id == commit.id) return held;
    throw ConflictError(cat("version v", commit.number, " of ", local.describe(),
                            " is another model than that of ", name.history.versions.describe(),
                            "; pull it under another name, with name= (--as), ",
                            "or remove the store's version"));
  }

  void pull_name(NameToPull& name) {
    History local = store_.exists() ? History::read(store_, name.local_name)
                                    : History::in_memory(name.local_name, store_.root(), 0, {}, {});
    std::optional<Digest> previous = local.newest_id();
    std::vector<Commit>& commits = name.requests.commits;
    std::vector<VersionTally> tallies;
    for (std::size_t first = 0, end = 0; end < commits.size();) {
      Commit& commit = commits[end++];
      tallies.push_back(
          receive(name, commit, holder_of(local, name, commit), std::exchange(previous, commit.id)));
      // A commit rewrites the history, so a long one takes several versions at a time.
      if (end < commits.size() && end - first <= local.size() / 64) continue;
      enter(name, std::span(commits).subspan(first, end - first), end == commits.size(), local);
      first = end;
    }
    std::vector<Commit> arrived;
    for (const Commit& commit : commits) arrived.push_back(local.numbered(commit.number).value_or(commit));
    tally.add(name.requests, local.versions(arrived), tallies);
  }

  /// What a version that the store has already takes, unless part of it has been lost.
  std::optional<std::uint64_t> size_if_whole(const NameToPull& name, const Commit& commit,
                                             const Commit& held) const {
    try {
      const std::shared_ptr<const StoredModel> model = open_by_id(store_, commit.id, true);
      if (!model || model->lost_segment() != nullptr) return {};
      // An id can be forged, so only a version that came from the same commit is taken on trust.
      ChunkHashes hashes(store_);
      if ((held.created != commit.created || name.requests.sealed.contains(commit.number)) &&
          seal_of(store_, *model, hashes) != name.history.models.at(commit.id).seal)
        return {};
      return model->description().logical_bytes();
    } catch (const CorruptError&) {
      return {};
    }
  }

  VersionTally receive(const NameToPull& name, Commit& commit, const std::optional<Commit>& held,
                       const std::optional<Digest>& previous) {
    if (held && !options_.verify) {
      if (const std::optional<std::uint64_t> size = size_if_whole(name, commit, *held))
        return {.logical_bytes = *size};
    }
    const remote::ModelRecord& record = name.history.models.at(commit.id);
    const remote::RemoteModel model(call_, client_, {name.history.versions.version(commit), commit, record});
    const remote::RemoteManifest& manifest = model.manifest();
    if (before_fetching_) before_fetching_(manifest.catalog);

    RemoteChunks chunks(call_, model, transfer().held(), previous.has_value());
    const Transfer::Receipt receipt =
        transfer().receive(manifest.catalog, chunks, previous, {manifest.hashes, options_.verify});
    note_seal(store_, record.seal, commit.id);
    commit.bytes_added = receipt.bytes_added;
    return {chunks.moved_bytes, receipt.moved_bytes, manifest.catalog.description.logical_bytes()};
  }

  void enter(const NameToPull& name, std::span<const Commit> commits, bool with_tags, History& local) {
    const auto is_there = [&](const Commit& commit) { return local.numbered(commit.number).has_value(); };
    const auto is_set = [&](const auto& tag) {
      return !with_tags || (local.tags().contains(tag.first) && local.tags().at(tag.first) == tag.second);
    };
    if (std::ranges::all_of(commits, is_there) && std::ranges::all_of(name.requests.tags, is_set)) {
      // The history may be that of a pull that was killed before this sync.
      return store_.file_system().sync_directory(store_.refs());
    }
    store_.context().report({"committing"});
    HistoryUpdate update(transfer().lock(), name.local_name);
    History& history = update.history();
    std::vector<Commit> added;
    for (const Commit& commit : commits) {
      if (holder_of(history, name, commit)) continue;
      history.reserve_numbers(commit.number);
      added.push_back(history.insert(commit));
    }
    std::vector<std::string> moved;
    for (const auto& [tag, number] : name.requests.tags) {
      if (with_tags && history.numbered(number) && !is_overtaken(name, history, tag) &&
          history.set_tag(tag, number))
        moved.push_back(cat(name.local_name, ":", tag));
    }
    update.write(added);
    tally.add_moved_tags(moved);
    local = std::move(history);
  }

  /// Whether another pull has brought the tag further while this one was under way.
  bool is_overtaken(const NameToPull& name, const History& local, const std::string& tag) const {
    const auto number_in = [&](const std::map<std::string, std::uint64_t>& tags) {
      return tags.contains(tag) ? tags.at(tag) : 0;
    };
    const std::uint64_t held = number_in(local.tags());
    if (held == number_in(name.tags_before) || held == number_in(name.requests.tags)) return false;
    return client_.reading(call_, [&](const remote::RootPtr& root) {
      const remote::RemoteHistory now = client_.history(call_, *root, name.history.versions.name());
      return number_in(now.versions.tags()) != number_in(name.requests.tags);
    });
  }

  /// Not before it is needed, so that a pull with nothing to do takes no lock.
  Transfer& transfer() { return transfer_ ? *transfer_ : transfer_.emplace(store_); }

  const net::Call& call_;
  remote::Client& client_;
  const StoreDirectory& store_;
  const PullOptions& options_;
  const BeforeFetching& before_fetching_;
  std::map<std::string, std::map<std::string, std::uint64_t>> tags_before_;
  std::optional<Transfer> transfer_;
};

}  // namespace

TransferReport pull_versions(const net::Call& call, remote::Client& remote, const std::vector<Ref>& refs,
                             const StoreDirectory& store, const PullOptions& options,
                             const BeforeFetching& before_fetching) {
  constexpr int most_attempts = 16;
  const std::vector<RefsOfName> names = group_by_name(refs, options.all);
  if (options.name) check_name(*options.name);
  if (options.name && names.size() > 1)
    throw ArgumentError(
        cat("several models cannot all be pulled as ", quote(*options.name), "; pull each by itself"));
  if (names.empty()) return {};

  const std::uint64_t requests_before = call.requests();
  call.begin("pulling");
  Puller puller(call, remote, store, options, before_fetching);
  puller.note_tags(names);
  const RemoteNotes notes(store, remote);
  remote::RootPtr root = notes.read_root(call);
  if (!root) remote.throw_absent();
  for (int attempt = 1;; ++attempt) {
    try {
      puller.pull(*root, names);
      break;
    } catch (const remote::VersionGone&) {
      // A name or a tag may lead to another by now.
      if (attempt == most_attempts) throw;
      root = remote.require_root(call);
    } catch (const remote::MissingObject&) {
      if (!remote.move_on(call, root)) throw;
    }
  }
  notes.note(*root);
  return puller.tally.finish(call.requests() - requests_before);
}

void pull_on_top(const net::Call& call, remote::Client& remote, remote::RemoteHistory history,
                 const StoreDirectory& store, std::uint64_t counter) {
  const PullOptions options;
  const BeforeFetching nobody;
  call.begin("pulling");
  Puller(call, remote, store, options, nobody).pull_on_top(std::move(history), counter);
}

}  // namespace mstore
