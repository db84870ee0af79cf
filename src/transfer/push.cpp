#include "transfer/push.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "base/threads.hpp"
#include "model/model_id.hpp"
#include "remote/commit.hpp"
#include "store/seal.hpp"
#include "transfer/chunk_sender.hpp"
#include "transfer/numbering.hpp"
#include "transfer/push_entries.hpp"
#include "transfer/scratch_copy.hpp"
#include "transfer/stock.hpp"

namespace mstore {
namespace {

using remote::Root;
using Clock = std::chrono::steady_clock;

constexpr std::size_t most_versions_in_a_commit = 512;
constexpr std::size_t most_chunks_in_a_commit = 1 << 20;
constexpr int most_restarts = 100;

class Pusher {
 public:
  Pusher(const net::Call& call, const StoreDirectory& store, remote::Client& client,
         const PushOptions& options)
      : call_(call),
        store_(store),
        client_(client),
        options_(options),
        notes_(store, client),
        hashes_(store),
        finder_(store) {}

  TransferReport run(std::vector<NameToPush>& names) {
    root_ = notes_.read_root(call_);
    try {
      for (NameToPush& name : names) push_in_spite_of_gc(name);
    } catch (...) {
      stock_.reset();
      hashes_.save();
      throw;
    }
    hashes_.save();
    notes_.note(*root_);
    return tally_.finish(call_.requests());
  }

 private:
  void push_in_spite_of_gc(NameToPush& name) {
    expect_ = options_.expect;
    for (int restarts = 0; restarts < most_restarts; ++restarts) {
      try {
        return push(name);
      } catch (const StockOutdated&) {
        root_ = client_.require_root(call_);
      } catch (const remote::MissingObject&) {
        if (!root_ || (!client_.move_on(call_, root_) && (!stock_ || stock_->holds_under(*root_)))) throw;
      }
      if (!stock_) continue;
      stock_->flush();
      if (root_->identity == stock_identity_) carried_ = stock_->own_packs();
      stock_.reset();
    }
    throw ConflictError(cat("gc changed ", quote(client_.location()), " ", most_restarts,
                            " times during the push of ", quote(name.history.name()),
                            "; run gc less often, or with a longer grace"));
  }

  remote::RemoteHistory remote_history(const Root* root, const std::string& name) const {
    return root != nullptr ? client_.history(call_, *root, name)
                           : remote::RemoteHistory::empty(name, client_.location());
  }

  /// Repeated, it goes on from what it has committed.
  void push(NameToPush& name) {
    remote::RemoteHistory remote = remote_history(root_.get(), name.history.name());
    require_expected(remote.versions, name, expect_);
    const std::vector<Commit>& commits = name.requests.commits;
    const CopyNumbering numbering(name.history.commits(), remote.versions.commits());
    if (!name.remote_tags_before) name.remote_tags_before = remote.versions.tags();
    std::vector<std::size_t> order(commits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::size_t i) { return numbering.rank(commits[i]); });
    std::set<std::pair<Digest, std::int64_t>> present;
    for (const Commit& commit : remote.versions.commits()) present.emplace(commit.id, commit.created);

    // Older versions wait for each other, so that the newest is put back on top of them only once.
    std::size_t past_older = order.size();
    while (past_older > 0 && !numbering.is_older(commits[order[past_older - 1]])) --past_older;
    std::vector<Commit> earlier = remote.versions.commits();
    std::vector<Commit> copies(commits.size());
    std::vector<Prepared> batch;
    std::size_t chunks = 0;
    std::size_t fresh = 0;
    for (std::size_t done = 1; done <= order.size(); ++done) {
      const std::size_t position = order[done - 1];
      if (present.emplace(commits[position].id, commits[position].created).second) {
        chunks += batch.emplace_back(prepare(name, position, remote, earlier)).hashes.size();
        earlier.push_back(commits[position]);
        ++fresh;
      } else {
        batch.push_back({position});
        if (const auto model = finder_.open(commits[position].id))
          name.tallies[position].logical_bytes = model->description().logical_bytes();
      }
      const bool is_due =
          fresh >= most_versions_in_a_commit || chunks >= most_chunks_in_a_commit ||
          (fresh > 0 && Clock::now() - last_commit_ > call_.context().environment().commit_interval);
      if (done < order.size() && (!is_due || done < past_older)) continue;
      write_manifests(batch);
      remote = commit(name, batch, done == order.size(), copies);
      batch.clear();
      chunks = fresh = 0;
    }
    tally_.add(name.requests, remote.versions.versions(copies), name.tallies);
  }

  Stock& stock() {
    if (stock_ && !stock_->holds_under(*root_)) throw StockOutdated();
    if (stock_) return *stock_;
    remote::require_conditional_writes(call_, client_, *root_);
    Stock& fresh = stock_.emplace(call_, client_, &notes_, root_);
    stock_identity_ = root_->identity;
    fresh.take_over(std::exchange(carried_, {}));
    for (const remote::PieceTable& index : fresh.holdings().tables()) finder_.add_held(index.models());
    return fresh;
  }

  Prepared prepare(NameToPush& name, std::size_t position, const remote::RemoteHistory& remote,
                   std::span<const Commit> earlier) {
    const Commit& commit = name.requests.commits[position];
    const std::string ref = cat(name.history.name(), ":v", commit.number);
    std::shared_ptr<const StoredModel> model = open_by_id(store_, commit.id, true, ref);
    // This tells a version that has just been removed from one that is damaged.
    if (!model || model->lost_segment() != nullptr) model = open_snapshot(store_, ref, true).model;
    const Catalog& catalog = model->manifest().catalog();
    std::optional<SampledModel> described;
    const bool is_first = !root_;
    // A first push has nothing to send until the remote exists, so it does what it can meanwhile.
    call_.together(is_first ? 2 : 1, 2, [&](const net::Call& branch, std::size_t i) {
      if (i == 1) return void(root_ = remote::create_remote(branch, client_));
      catalog.check_id();
      described.emplace(model);
      if (is_first) hash_ahead(*model, hashes_);
    });
    SampledModel& sampled = described.value();
    Outlet outlet{call_,           hashes_,           stock().holdings(),
                  stock().packs(), options_.compress, [&] { commit_packs_if_due(); }};
    SentModel sent = send_chunks(outlet, sampled, [&](bool has_new_chunks) -> std::optional<BaseModel> {
      if (options_.base) return named_base(*options_.base, earlier);
      if (!options_.find_base || (!has_new_chunks && earlier.empty())) return {};
      return finder_.find(sampled, name.history.name(), earlier);
    });
    finder_.add_held({&commit.id, 1});

    VersionTally& tally = name.tallies[position];
    tally.moved_bytes += sent.tally.moved_bytes;
    tally.raw_bytes += sent.tally.raw_bytes;
    tally.logical_bytes = sent.tally.logical_bytes;
    if (!sent.tally.base.empty()) tally.base = sent.tally.base;
    const Sha256 seal = model_seal(catalog.description, catalog.digests, sent.hashes);
    Prepared prepared{position, model->manifest(), std::move(sent.hashes), {seal}};
    // The manifest that the remote has for it serves, unless there are new pieces to list.
    if (const auto known = remote.models.find(commit.id);
        known != remote.models.end() && tally.moved_bytes == 0 && known->second.seal == seal)
      prepared.record = known->second;
    return prepared;
  }

  /// It is fetched if the store lacks it.
  BaseModel named_base(const Ref& ref, std::span<const Commit> earlier) {
    if (!named_base_) {
      try {
        const remote::Located found = client_.locate(call_, *root_, parse_ref(ref.text()));
        named_base_ = {found.version.ref(), finder_.open(found.commit.id)};
        if (!named_base_->model)
          named_base_->model =
              pull_scratch_copy(call_, client_, found.version, store_.remotes() + "/base").model;
      } catch (const NotFoundError& error) {
        named_base_ = own_base(ref, error);
      }
    }
    BaseModel base = *named_base_;
    base.is_previous = !earlier.empty() && earlier.back().id == base.model->manifest().id();
    return base;
  }

  /// For a ref that only the store knows, of a model that the remote holds under another.
  BaseModel own_base(const Ref& ref, const NotFoundError& cause) {
    try {
      const Snapshot snapshot = open_snapshot(store_, ref.text(), true);
      if (finder_.is_held(snapshot.model->manifest().id())) return {snapshot.version.ref(), snapshot.model};
    } catch (const NotFoundError&) {
      // The remote's answer is the one that matters.
    }
    throw NotFoundError(cat("the base ", quote(ref.text()), " must be pushed first: ", cause.what()));
  }

  void commit_packs_if_due() {
    if (Clock::now() - last_commit_ < call_.context().environment().commit_interval || !stock().gather())
      return;
    root_ = remote::commit(call_, client_, root_, [&](const Root& current) {
      if (!stock_->holds_under(current)) throw StockOutdated();
      Root next = current;
      stock_->enter_index(call_, next, {});
      return next;
    });
    committed(false);
    hashes_.save();
  }

  void committed(bool with_versions) {
    if (stock_) stock_->committed(*root_, with_versions);
    last_commit_ = Clock::now();
  }

  /// They are uploaded with the commit's other records.
  void write_manifests(std::vector<Prepared>& batch) {
    std::vector<Prepared*> wanted;
    for (Prepared& version : batch) {
      if (version.manifest && version.record.manifest.size == 0) wanted.push_back(&version);
    }
    if (stock_) stock_->seal();
    unsent_.assign(wanted.size(), std::nullopt);
    call_.together(wanted.size(), thread_count(), [&](const net::Call& branch, std::size_t i) {
      Prepared& version = *wanted[i];
      const remote::Object object = remote::RemoteManifest::encode(branch, version.manifest->catalog(),
                                                                   version.hashes, stock_->holdings());
      version.record.manifest = {remote::Key::fresh(client_.backend(), root_->floor), object.bytes().size(),
                                 object.sum()};
      unsent_[i].emplace(version.record.manifest.key, object);
    });
  }

  /// All at once, and beside the last packs.
  void upload_records(Root& next, remote::RemoteHistory& history, std::span<const Digest> added) {
    call_.together(2 + unsent_.size(), net::connection_count(8), [&](const net::Call& branch, std::size_t i) {
      if (i == 0) return remote::enter_history(branch, client_, next, history);
      if (i == 1) return stock_ ? stock_->enter_index(branch, next, added) : void();
      const auto& [key, object] = unsent_[i - 2].value();
      client_.backend().put(branch, key.path(remote::Kind::manifest), object.bytes(), nullptr);
    });
    unsent_.clear();
    if (stock_) stock_->flush();
  }

  /// Returns the remote's history, and sets the commits that stand there for the batch's.
  remote::RemoteHistory commit(NameToPush& name, std::span<const Prepared> batch, bool with_tags,
                               std::vector<Commit>& copies) {
    std::optional<remote::RemoteHistory> history;
    std::vector<std::string> moved_tags;
    root_ = remote::commit(call_, client_, root_, [&](const Root& current) -> std::optional<Root> {
      if (stock_ && !stock_->holds_under(current)) throw StockOutdated();
      history = client_.history(call_, current, name.history.name());
      require_expected(history->versions, name, expect_);
      // After the root, so that it knows whatever another push from this store has put there.
      History now = History::read(store_, name.history.name());
      const std::vector<Digest> added = enter_versions(*history, name, now, batch, copies);
      moved_tags = with_tags ? move_tags(history->versions, name, now, copies) : std::vector<std::string>();
      if (added.empty() && moved_tags.empty()) return {};

      Root next = current;
      upload_records(next, *history, added);
      return next;
    });
    // If a rival has pushed the same version, they may not have been waited for.
    if (stock_) stock_->flush();
    committed(true);
    // It was about the remote before this push.
    expect_ = {};
    tally_.add_moved_tags(moved_tags);
    return std::move(*history);
  }

  const net::Call& call_;
  const StoreDirectory& store_;
  remote::Client& client_;
  const PushOptions& options_;
  const RemoteNotes notes_;
  ChunkHashes hashes_;
  BaseFinder finder_;
  TransferTally tally_;

  /// Null while the remote does not exist.
  remote::RootPtr root_;
  Expect expect_;
  std::optional<BaseModel> named_base_;
  Clock::time_point last_commit_ = Clock::now();
  /// Not before it is needed, so that a push with nothing to do reads no index.
  std::optional<Stock> stock_;
  std::vector<std::optional<std::pair<remote::Key, remote::Object>>> unsent_;
  Digest stock_identity_;
  std::vector<remote::PieceTable> carried_;
};

/// A push that has nothing to code would never look for it. The store is asked first, which costs no request.
void require_known_base(const net::Call& call, const StoreDirectory& store, remote::Client& remote,
                        const Ref& base) {
  try {
    open_snapshot(store, base.text(), true);
    return;
  } catch (const NotFoundError&) {
    // The remote may have it.
  } catch (const CorruptError&) {
    // The remote's copy serves.
  }
  try {
    remote.locate(call, base.text());
  } catch (const NotFoundError& error) {
    throw NotFoundError(
        cat("the base ", quote(base.text()), " is in neither the store nor the remote: ", error.what()));
  }
}

}  // namespace

TransferReport push_versions(const net::Call& call, const StoreDirectory& store, const std::vector<Ref>& refs,
                             remote::Client& remote, const PushOptions& options) {
  if (options.expect.number && refs.size() > 1)
    throw ArgumentError("expect is about one ref, and there are several; push each by itself");
  if (options.base && !options.compress) throw ArgumentError("a raw push takes no base; drop either");
  if (options.base) parse_ref(options.base->text());
  remote.backend().require_writable();
  // A mistyped ref stops the push before anything is sent.
  std::vector<NameToPush> names;
  for (const RefsOfName& of_name : group_by_name(refs, options.all)) {
    if (names.empty()) store.require();
    History history = History::read(store, of_name.name);
    NameRequests requests = find_requests(history, of_name, options.all, nullptr);
    history.commits();
    std::vector<VersionTally> tallies(requests.commits.size());
    std::string tag = options.all || requests.tags.empty() ? "" : requests.tags.begin()->first;
    names.push_back({std::move(history), std::move(requests), std::move(tallies), std::move(tag)});
  }
  if (names.empty()) return {};
  if (options.base) require_known_base(call, store, remote, *options.base);
  call.begin("pushing");
  return Pusher(call, store, remote, options).run(names);
}

TransferReport push_commits(const net::Call& call, const StoreDirectory& store, History history,
                            NameRequests requests, remote::Client& remote, const Expect& expect) {
  history.commits();
  std::vector<VersionTally> tallies(requests.commits.size());
  std::vector<NameToPush> names;
  names.push_back({std::move(history), std::move(requests), std::move(tallies)});
  const PushOptions options{.expect = expect};
  call.begin("pushing");
  return Pusher(call, store, remote, options).run(names);
}

}  // namespace mstore
