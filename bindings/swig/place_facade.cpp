#include "place_facade.hpp"

#include "api/plain.hpp"
#include "options.hpp"

namespace mstore::facade {
namespace {

using Place = PlaceHandle::Place;

template <typename Use>
auto on_history(const Place& place, const Use& use) {
  const auto* store = std::get_if<Store>(&place);
  return store != nullptr ? use(*store) : use(std::get<Remote>(place));
}

std::string path_of(const Place& place) {
  if (const auto* remote = std::get_if<Remote>(&place)) return remote->location();
  const auto* store = std::get_if<Store>(&place);
  return store != nullptr ? store->path() : std::get<Cache>(place).path();
}

ModelHandle* open_in(const Place& place, const Ref& ref, const OpenOptions& options) {
  Model model = std::visit([&](const auto& held) { return held.open(ref, options); }, place);
  return new ModelHandle(std::move(model), path_of(place), options, std::holds_alternative<Remote>(place));
}

/// What `ModelHandle::reference` gave.
struct Reference {
  explicit Reference(const Value& fields)
      : path(fields[0].as<Bytes>().view()),
        version{.name = fields[2].as<std::string>(),
                .number = static_cast<std::uint64_t>(fields[3].as<std::int64_t>()),
                .id = fields[1].as<std::string>()},
        options{static_cast<Mode>(fields[4].as<std::int64_t>()), fields[5].as<std::int64_t>() != 0} {}

  std::string path;
  /// Only the id, for a file.
  Version version;
  OpenOptions options;
};

std::vector<Ref> refs_from(const Value& refs) {
  const std::vector<std::string> texts = Options::strings(refs, "refs");
  return {texts.begin(), texts.end()};
}

std::pair<Attachments, CommitOptions> for_saving(const Value& metadata, const Value& options) {
  return Options::read(options, [&](const Options& given) {
    return std::pair{given.attachments(metadata), given.for_committing()};
  });
}

PushOptions for_pushing(const Options& given) {
  PushOptions chosen{.all = given.flag("all")};
  if (const Value& base = given["base"]; base == Value(false)) {
    chosen.find_base = false;
  } else if (base == Value(true)) {
    throw ArgumentError("'base' must be a ref, or false for none; leave it out to have one found");
  } else if (!base.is_none()) {
    chosen.base = Options::text(base, "base");
  }
  chosen.compress = given.flag("compress", true);
  chosen.expect = given.expect();
  return chosen;
}

PullOptions for_pulling(const Options& given) {
  return {given.flag("all"), given.string("name"), given.flag("verify")};
}

WatchOptions for_watching(const Options& given) {
  return {given.duration("interval").value_or(WatchOptions().interval)};
}

CacheOptions for_caching(const Options& given) {
  return {given.count("max_bytes"), given.flag("offline")};
}

template <typename Holder>
Value checkout_from(const Holder& holder, const std::string& ref, const Path& cache_dir,
                    const Value& options) {
  CheckoutOptions chosen =
      Options::read(options, [](const Options& given) { return CheckoutOptions{given.format()}; });
  if (!cache_dir.bytes.empty()) chosen.cache_dir = cache_dir.bytes;
  return Bytes(holder.checkout(ref, chosen).string());
}

}  // namespace

Value WatchHandle::advance(bool waiting) {
  if (in_use_.exchange(true))
    throw ArgumentError("this watch is already waiting; give each thread or handler one of its own");
  const auto release = [](std::atomic<bool>* flag) { *flag = false; };
  const std::unique_ptr<std::atomic<bool>, decltype(release)> held(&in_use_);
  const std::optional<Version> version = waiting ? watch_.next() : watch_.poll();
  return Tuple{{plain(version), plain(std::exchange(*pulls_, {}))}};
}

Value PlaceHandle::path() const {
  return Bytes(path_of(place));
}

Value PlaceHandle::resolve(const std::string& ref) const {
  return plain(std::visit([&](const auto& held) { return held.resolve(ref); }, place));
}

ModelHandle* PlaceHandle::open(const std::string& ref, const Value& options) const {
  return open_in(place, ref, Options::read(options, &Options::for_opening));
}

ModelHandle* PlaceHandle::reopen(const Value& reference) const {
  const Reference known(reference);
  try {
    return open_in(place, known.version, known.options);
  } catch (const NotFoundError&) {
    // The version has been removed, and another may have its bytes.
    return open_in(place, cat(known.version.name, "@", known.version.id), known.options);
  }
}

Tree* PlaceHandle::load(const std::string& ref, const Value& options) const {
  const auto chosen = Options::read(options, &Options::for_loading);
  return new Tree{chosen.finish(std::visit(
      [&](const auto& held) { return held.load(ref, chosen.opening, chosen.select, chosen.subtree); },
      place))};
}

Value PlaceHandle::metadata(const Value& version) const {
  return std::visit([&](const auto& held) { return held.metadata(Options::version(version)); }, place);
}

WatchHandle* PlaceHandle::watch(const std::string& ref, const Value& options) const {
  const WatchOptions chosen = Options::read(options, for_watching);
  return new WatchHandle(std::visit([&](const auto& held) { return held.watch(ref, chosen); }, place));
}

Value HistoryHandle::export_model(const std::string& ref, const Path& destination,
                                  const Value& options) const {
  const auto chosen =
      Options::read(options, [](const Options& given) { return std::pair{given.format(), given.subtree()}; });
  return plain_paths(on_history(place, [&](const auto& held) {
    return held.export_model(ref, destination.bytes, chosen.first, chosen.second);
  }));
}

Value HistoryHandle::names() const {
  return on_history(place, [](const auto& held) { return plain(held.names()); });
}

Value HistoryHandle::log(const std::string& name) const {
  return on_history(place, [&](const auto& held) { return plain(held.log(name)); });
}

std::string HistoryHandle::seal(const std::string& ref) const {
  return on_history(place, [&](const auto& held) { return held.seal(ref); });
}

Value HistoryHandle::tag(const std::string& ref, const std::string& tag, const Value& options) const {
  const Expect expect = Options::read(options, &Options::expect);
  return on_history(place, [&](const auto& held) { return plain(held.tag(ref, tag, expect)); });
}

void HistoryHandle::untag(const std::string& name, const std::string& tag) const {
  on_history(place, [&](const auto& held) { held.untag(name, tag); });
}

Value HistoryHandle::promote(const std::string& ref, const std::string& tag, const Value& options) const {
  const PromoteOptions chosen = Options::read(options, [](const Options& given) {
    return PromoteOptions{given.count("keep").value_or(PromoteOptions().keep), given.expect()};
  });
  return on_history(place, [&](const auto& held) { return plain(held.promote(ref, tag, chosen)); });
}

Value HistoryHandle::rollback(const std::string& name, const std::string& tag) const {
  return on_history(place, [&](const auto& held) { return plain(held.rollback(name, tag)); });
}

Value HistoryHandle::remove(const std::string& ref, bool all) const {
  return on_history(place, [&](const auto& held) { return plain(held.remove(ref, all)); });
}

Value HistoryHandle::prune(const std::string& name, const Value& options) const {
  const auto chosen = Options::read(options, [](const Options& given) {
    return std::pair{given["keep"], PruneOptions{given.duration("older_than"), given.flag("dry_run")}};
  });
  const std::uint64_t keep = Options::natural(chosen.first, "keep");
  return on_history(place, [&](const auto& held) { return plain(held.prune(name, keep, chosen.second)); });
}

Value HistoryHandle::verify(const Value& ref) const {
  std::optional<Ref> chosen;
  if (!ref.is_none()) chosen = Options::typed<std::string>(ref, "ref", "text");
  return on_history(place, [&](const auto& held) { return plain(held.verify(chosen)); });
}

Value HistoryHandle::diff(const std::string& a, const std::string& b, bool sizes) const {
  return on_history(place, [&](const auto& held) { return plain(held.diff(a, b, sizes)); });
}

Value HistoryHandle::usage() const {
  return on_history(place, [](const auto& held) { return plain(held.usage()); });
}

RemoteHandle::RemoteHandle(const Path& location) : HistoryHandle(Remote(location.bytes)) {}

Value RemoteHandle::gc(const Value& options) const {
  return plain(remote().gc(Options::read(options, [](const Options& given) {
    RemoteGcOptions chosen{given.flag("dry_run")};
    chosen.grace = std::chrono::ceil<std::chrono::seconds>(given.duration("grace").value_or(chosen.grace));
    chosen.repack = given.flag("repack", true);
    return chosen;
  })));
}

CacheHandle::CacheHandle(const RemoteHandle& remote, const Path& path, const Value& options)
    : PlaceHandle(Cache(remote.remote(), path.bytes, Options::read(options, for_caching))) {}

Value CacheHandle::checkout(const std::string& ref, const Path& cache_dir, const Value& options) const {
  return checkout_from(std::get<Cache>(place), ref, cache_dir, options);
}

StoreHandle::StoreHandle() : HistoryHandle(Store()) {}

StoreHandle::StoreHandle(const Path& path) : HistoryHandle(Store(path.bytes)) {}

Value StoreHandle::save(const std::string& name, const Value& tree, const Value& metadata,
                        const Value& options) const {
  const auto [attachments, committing] = for_saving(metadata, options);
  return plain(store().save(name, tree, attachments, committing));
}

WriterHandle* StoreHandle::writer(const std::string& name, const Value& metadata,
                                  const Value& options) const {
  const auto [attachments, committing] = for_saving(metadata, options);
  return new WriterHandle(store().writer(name, attachments, committing));
}

Value StoreHandle::derive(const std::string& base, const Value& tensors, const Value& metadata,
                          const Value& options) const {
  const auto [changes, name, committing] = Options::read(options, [&](const Options& given) {
    Changes asked{tensors.is_none() ? Dict() : Options::typed<Dict>(tensors, "tensors", "a dict"),
                  Options::strings(given["delete"], "delete"), given.attachments(metadata)};
    return std::tuple{std::move(asked), given.string("name"), given.for_committing()};
  });
  return plain(store().derive(base, name, changes, committing));
}

Value StoreHandle::import_model(const Path& source, const std::string& name, const Value& options) const {
  const auto [select, committing, taking] = Options::read(options, [](const Options& given) {
    ImportOptions taken = given.for_taking();
    if (!given["metadata"].is_none())
      taken.metadata = Options::typed<Dict>(given["metadata"], "metadata", "a dict");
    return std::tuple{given.select(), given.for_committing(), std::move(taken)};
  });
  return plain(store().import_model(source.bytes, name, select, committing, taking));
}

Value StoreHandle::checkout(const std::string& ref, const Path& cache_dir, const Value& options) const {
  return checkout_from(store(), ref, cache_dir, options);
}

Value StoreHandle::gc(const Value& options) const {
  return plain(store().gc(Options::read(options, [](const Options& given) {
    return GcOptions{given.flag("dry_run"), given.duration("wait").value_or(GcOptions().wait),
                     given.flag("repack", true)};
  })));
}

Value StoreHandle::copy(const Value& refs, const StoreHandle& destination) const {
  return plain(store().copy_with_report(refs_from(refs), destination.store()));
}

Value StoreHandle::push(const RemoteHandle& remote, const Value& refs, const Value& options) const {
  return plain(store().push(remote.remote(), refs_from(refs), Options::read(options, for_pushing)));
}

Value StoreHandle::pull(const RemoteHandle& remote, const Value& refs, const Value& options) const {
  return plain(store().pull(remote.remote(), refs_from(refs), Options::read(options, for_pulling)));
}

WatchHandle* StoreHandle::follow(const RemoteHandle& remote, const std::string& ref,
                                 const Value& options) const {
  const auto [pulling, watching] = Options::read(
      options, [](const Options& given) { return std::pair{for_pulling(given), for_watching(given)}; });
  const auto pulls = std::make_shared<WatchHandle::Pulls>();
  const auto note = [pulls](const TransferReport& report) { pulls->push_back(report); };
  return new WatchHandle(store().follow(remote.remote(), ref, pulling, watching, note), pulls);
}

ModelHandle* reopen(const Value& reference) {
  const Reference known(reference);
  if (!known.version.name.empty()) return StoreHandle(Path{known.path}).reopen(reference);
  Model model = mstore::open_file(known.path, known.options);
  if (model.id() != known.version.id) {
    throw ConflictError(
        cat(quote(known.path), " has been replaced since it was opened; keep versions in a store"));
  }
  return new ModelHandle(std::move(model), known.path, known.options);
}

}  // namespace mstore::facade
