#include "transfer/remote_cache.hpp"

#include <algorithm>
#include <cerrno>

#include "base/report.hpp"
#include "base/text.hpp"
#include "model/source.hpp"
#include "transfer/pull.hpp"
#include "transfer/remote_notes.hpp"

namespace mstore {
namespace {

using namespace std::chrono_literals;

/// Empty if the cache lacks what is looked for, has it damaged, or is being wiped.
template <typename Look>
auto unless_lost(const Look& look) -> decltype(look()) {
  try {
    return look();
  } catch (const CorruptError&) {
    return {};
  } catch (const Error& error) {
    if (!may_be_a_wipe(error)) throw;
    return {};
  }
}

CacheNotes::Answer answer_of(const Version& version) {
  return {version.number, Digest::parse(version.id).value()};
}

/// It is retried, since a cache that is being deleted can look like one.
class OrdinaryStore : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

}  // namespace

bool is_outage(const Error& error, const std::string& local_root) {
  if (dynamic_cast<const RemoteError*>(&error) != nullptr) return true;
  const auto* system = dynamic_cast<const SystemError*>(&error);
  return system != nullptr && !(system->path() + "/").starts_with(local_root + "/") &&
         !local_root.starts_with(system->path() + "/");
}

RemoteCache::RemoteCache(const net::Call& call, remote::Client& remote, const std::string& path,
                         const CacheOptions& options, const Ref& ref)
    : call_(call),
      remote_(remote),
      offline_(options.offline),
      ref_(ref.text()),
      parsed_(parse_ref(ref_)),
      store_(path, call.context()),
      capped_(store_, {.bytes = options.max_bytes.value_or(UINT64_MAX), .patience = 24h}),
      notes_(store_) {}

Version RemoteCache::resolve() {
  const std::optional<Version> last = known();
  if (last && is_pinned()) return *last;
  if (offline_) return look();
  try {
    return persisting([&] { return ask(last ? call_.in_a_hurry() : call_); },
                      [&](const Error& error) { return is_passing(error); });
  } catch (const Error& error) {
    if (!last || !may_fall_back(error)) throw;
    warn_of_fallback(error, *last);
    return *last;
  }
}

Model RemoteCache::open(const OpenOptions& options) {
  const auto attempt = [&] {
    if (is_pinned() || offline_) {
      if (const std::optional<Model> model = open_known(options)) return *model;
    }
    if (offline_) return obtain_once(look(), options);
    try {
      return obtain_once(ask(!is_pinned() && known() ? call_.in_a_hurry() : call_), options);
    } catch (const Error& error) {
      const std::optional<Model> model = may_fall_back(error) ? open_known(options) : std::nullopt;
      if (!model) throw;
      warn_of_fallback(error, model->version().value());
      return *model;
    }
  };
  return persisting(attempt, [&](const Error& error) { return is_passing(error); });
}

void RemoteCache::make_room_beside(const Model& model, std::uint64_t bytes) const {
  capped_.alone([&] { capped_.make_room_beside(Digest::parse(model.id()).value(), bytes); });
}

Version RemoteCache::look() {
  std::optional<Version> version = offline_ || is_pinned() ? known() : std::nullopt;
  if (!version && offline_) refuse_offline();
  if (!version)
    version = persisting([&] { return ask(call_.in_a_hurry()); },
                         [&](const Error& error) { return is_passing(error); });
  // What is watched is being served.
  if (held(answer_of(*version))) capped_.mark_used(version->id);
  return *version;
}

Model RemoteCache::obtain(const Version& version, const OpenOptions& options) {
  return persisting([&] { return obtain_once(version, options); },
                    [&](const Error& error) { return is_passing(error); });
}

/// A wipe, or a version that was removed between the look and the fetch.
bool RemoteCache::is_passing(const Error& error) const {
  return dynamic_cast<const OrdinaryStore*>(&error) != nullptr ||
         (identity_ && !gone_ && may_be_a_wipe(error));
}

bool RemoteCache::is_pinned() const {
  return parsed_.kind != ParsedRef::Kind::newest && parsed_.kind != ParsedRef::Kind::tag;
}

/// Checked after whatever it vouches for, since another process may give the cache to a new remote.
bool RemoteCache::is_ours() const {
  const std::optional<CacheNotes::Origin> origin = notes_.origin();
  return origin && (identity_ ? origin->identity == *identity_ : origin->is_at(remote_.location()));
}

std::optional<Version> RemoteCache::known() const {
  return unless_lost([&] {
    const std::optional<Version> version = is_pinned() ? known_as_pinned() : known_by_answers();
    return is_ours() ? version : std::nullopt;
  });
}

std::optional<Version> RemoteCache::known_as_pinned() const {
  // The error for an unknown name would read every name, to suggest one.
  if (History::read(store_, parsed_.name).size() == 0) return {};
  return Store(store_.root()).resolve(ref_);
}

std::optional<Version> RemoteCache::known_by_answers() const {
  const std::optional<std::vector<CacheNotes::Answer>> answers = notes_.answers(ref_);
  if (!answers) return parsed_.kind == ParsedRef::Kind::newest ? known_as_pinned() : std::nullopt;
  for (const CacheNotes::Answer& answer : *answers) {
    std::optional<Version> version = held(answer);
    if (version && parsed_.kind == ParsedRef::Kind::tag) version->tags = {parsed_.text};
    if (version) return version;
  }
  return {};
}

std::optional<Version> RemoteCache::held(const CacheNotes::Answer& answer) const {
  return unless_lost([&]() -> std::optional<Version> {
    const History history = History::read(store_, parsed_.name);
    const std::optional<Commit> commit = history.numbered(answer.number);
    if (!commit || commit->id != answer.id) return {};
    return history.version(*commit);
  });
}

std::optional<Model> RemoteCache::open_known(const OpenOptions& options) const {
  const std::optional<Version> last = known();
  std::optional<Model> model = last ? find(*last, options) : std::nullopt;
  if (model) capped_.mark_used(model->id());
  return model;
}

/// A remote that is missing or unreadable has not said that the ref is gone: it may be a disk that is not
/// mounted, or a proxy's page.
bool RemoteCache::may_fall_back(const Error& error) const {
  if (is_outage(error, store_.root())) return true;
  return !identity_ && (may_be_a_wipe(error) || dynamic_cast<const CorruptError*>(&error) != nullptr);
}

void RemoteCache::warn_of_fallback(const Error& error, const Version& version) const {
  report_warning(cat("using ", quote(version.ref()), ", the last known version of ", quote(ref_), ", since ",
                     quote(remote_.location()), " is unreachable: ", error.what()));
}

void RemoteCache::refuse_offline() const {
  refuse_ordinary_store();
  const std::optional<CacheNotes::Origin> origin = notes_.origin();
  const std::string cause = origin && !origin->is_at(remote_.location())
                                ? cat("knows its remote only as ", quote_some(origin->locations))
                                : cat("does not hold ", quote(ref_));
  throw NotFoundError(cat("the cache ", quote(store_.root()), " is offline and ", cause,
                          "; open the ref once without offline"));
}

void RemoteCache::refuse_ordinary_store() const {
  if (!notes_.is_ordinary_store()) return;
  throw OrdinaryStore(cat(quote(store_.root()),
                          " is a store and not a cache, and a cache would evict its models; ",
                          "give the cache a new or empty directory, or pull into the store"));
}

Version RemoteCache::ask(const net::Call& call) {
  identity_.reset();
  refuse_ordinary_store();
  // Which refuses a stale root, under which a tag would go back to a version that is cached.
  const RemoteNotes seen(store_, remote_);
  remote::RootPtr root = seen.read_root(call);
  try {
    if (!root) remote_.throw_absent();
  } catch (const NotFoundError& error) {
    throw MissingRemote(error);
  }
  for (;;) {
    try {
      adopt(root->identity);
      seen.note(*root);
      return locate(call, *root);
    } catch (const remote::MissingObject&) {
      if (!remote_.move_on(call, root)) throw;
    }
  }
}

Version RemoteCache::locate(const net::Call& call, const remote::Root& root) {
  try {
    const Version version = remote_.locate(call, root, parsed_).version;
    remember(version);
    return version;
  } catch (const NotFoundError&) {
    gone_ = true;
    if (!is_pinned() && known()) notes_.set_answers(ref_, {});
    throw;
  }
}

/// Makes it this remote's cache.
void RemoteCache::adopt(const Digest& identity) {
  identity_ = identity;
  const auto is_settled = [&] {
    const std::optional<CacheNotes::Origin> origin = notes_.origin();
    return origin && origin->identity == identity && origin->is_at(remote_.location());
  };
  if (is_settled()) return;
  try {
    notes_.create();
    capped_.alone([&] { adopt_alone(); }, is_settled);
  } catch (const SystemError&) {
    // A cache that may only be read serves a mirror too, though it cannot note that.
    if (!is_ours()) throw;
  }
}

void RemoteCache::adopt_alone() {
  std::optional<CacheNotes::Origin> origin = notes_.origin();
  const std::string& location = remote_.location();
  // After a long wait for the lock, it may be this process that is behind.
  if (!identity_ || (origin && origin->identity != identity_)) identity_ = remote_.identity(call_);
  if (origin && origin->identity != identity_ && !origin->is_at(location)) {
    throw ArgumentError(cat(quote(store_.root()), " is the cache of ", quote_some(origin->locations),
                            ", and ", quote(location), " is another remote; give each its own directory"));
  }
  if (!origin || origin->identity != identity_) {
    // The numbers of a remote that was made anew name other models. The chunks stay until room is needed.
    notes_.clear();
    const std::vector<Digest> names = store_.name_hashes();
    for (const Digest& name : names) store_.file_system().remove(store_.history(name));
    if (!names.empty()) store_.file_system().sync_directory(store_.refs());
    origin = {identity_.value(), {}};
  }
  if (origin->is_at(location)) return;
  origin->locations.push_back(printable(location));
  notes_.set_origin(*origin);
}

/// Until the new version is here, the one before it stays known.
void RemoteCache::remember(const Version& version) const {
  if (is_pinned()) return;
  std::vector answers{answer_of(version)};
  if (!held(answers[0])) {
    if (const std::optional<Version> last = known()) answers.push_back(answer_of(*last));
  }
  notes_.set_answers(ref_, answers);
}

Model RemoteCache::obtain_once(const Version& version, const OpenOptions& options) {
  if (offline_) return Store(store_.root()).open(exact_ref(version), options);
  return capped_.find_or_fill([&] { return find(version, options); }, [&] { return fill(version, options); },
                              [&] { return held(answer_of(version)).has_value(); });
}

/// A seal is checked by whatever is given it, and a number and id are not proof of one.
Ref RemoteCache::exact_ref(const Version& version) const {
  return parsed_.kind == ParsedRef::Kind::seal ? Ref(ref_) : Ref(version);
}

std::optional<Model> RemoteCache::find(const Version& version, const OpenOptions& options) const {
  return unless_lost([&]() -> std::optional<Model> {
    if (!held(answer_of(version))) return {};
    const Model model = Store(store_.root()).open(exact_ref(version), options);
    if (!is_ours()) return {};
    return ModelAccess::make(ModelAccess::source(model), version);
  });
}

Model RemoteCache::fill(const Version& version, const OpenOptions& options) {
  refuse_ordinary_store();
  notes_.create();
  adopt_alone();
  repair(version);
  const std::optional<Digest> base = base_of(version);
  // If it is here and would not open, it is damaged; and so may be what a new version shares with others.
  for (bool verify = held(answer_of(version)).has_value();; verify = true) {
    pull(version, base, verify);
    capped_.trim_around(answer_of(version).id, base);
    if (const std::optional<Model> model = find(version, options)) return *model;
    if (verify || !is_ours()) break;
  }
  throw ConflictError(cat(quote(version.ref()), " was deleted or damaged as it came into the cache ",
                          quote(store_.root()), "; check the disk, and what else uses that directory"));
}

void RemoteCache::pull(const Version& version, const std::optional<Digest>& base, bool verify) const {
  // A call of its own, since a failure cancels it, and this one may try again.
  const EnvironmentScope same(store_.context().environment());
  const net::Call call;
  const auto make_room = [&](const Catalog& catalog) { capped_.make_room_for(catalog, version.ref(), base); };
  // After a wipe, the pull may have made a store that would pass for an ordinary one.
  try {
    pull_versions(call, remote_, {exact_ref(version)}, StoreDirectory(store_.root(), call.context()),
                  {.verify = verify}, make_room);
  } catch (...) {
    if (os::status(store_.root())) notes_.create();
    throw;
  }
  notes_.create();
}

/// Mends what would stop a pull.
void RemoteCache::repair(const Version& version) const {
  os::FileSystem& file_system = store_.file_system();
  file_system.make_directory(store_.refs());
  if (!unless_lost([&] { return store_.exists(); })) {
    file_system.remove(store_.root() + "/format");
    store_.make_directories();
    store_.mark();
  }
  const bool readable = unless_lost([&] {
    History::read(store_, version.name).commits();
    return true;
  });
  if (!readable) file_system.remove(store_.history(StoreDirectory::hash_of(version.name)));
  // A remote that was restored from a backup gives numbers out again.
  const std::optional<Commit> rival = History::read(store_, version.name).numbered(version.number);
  if (rival && rival->id != answer_of(version).id)
    capped_.erase(version.name, [&](const Commit& commit) { return commit.number == version.number; });
}

/// The nearest earlier version, which deltas are coded against; after a rollback, the nearest later one.
std::optional<Digest> RemoteCache::base_of(const Version& version) const {
  History history = History::read(store_, version.name);
  std::optional<Digest> base;
  for (const Commit& commit : history.commits()) {
    if (commit.number < version.number || (!base && commit.number > version.number)) base = commit.id;
  }
  return base;
}

}  // namespace mstore
