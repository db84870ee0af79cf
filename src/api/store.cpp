#include "mstore/store.hpp"

#include <algorithm>

#include "api/checkout.hpp"
#include "api/part.hpp"
#include "api/sources.hpp"
#include "arena/mapped_source.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "mstore/files.hpp"
#include "store/history_edits.hpp"
#include "store/seal.hpp"
#include "store/snapshot.hpp"
#include "store/transaction.hpp"
#include "store/upkeep/gc.hpp"
#include "store/upkeep/usage.hpp"
#include "store/upkeep/verify.hpp"
#include "transfer/copy.hpp"
#include "tree/decoder.hpp"

namespace mstore {
namespace {

constexpr DefaultFolder default_store{"store", "MSTORE_DIR", "XDG_DATA_HOME", ".local/share"};

/// Reads a name's history under its locks, lets `change` at it, and writes it back.
template <typename Change>
auto change_history(const StoreDirectory& store, const std::string& name, Change&& change) {
  check_name(name);
  store.require();
  History::read(store, name).require();
  ChangeLock lock(store);
  HistoryUpdate update(lock, name);
  auto result = change(update.history());
  update.write();
  return result;
}

History read_history(const StoreDirectory& store, const std::string& name) {
  check_name(name);
  store.require();
  History history = History::read(store, name);
  history.require();
  return history;
}

}  // namespace

std::string_view library_version() {
  return MSTORE_VERSION;
}

Store::Store() : Store(default_store.path()) {}

Store::Store(const std::filesystem::path& path) : path_(os::absolute(path)) {}

Version Store::save(const std::string& name, const Value& tree, const Attachments& attachments,
                    const CommitOptions& options) const {
  check_commit(name, options);
  DescriptionBuilder builder(attachments);
  const std::vector<StorageData> storages = describe(builder, tree);
  ChangeLock lock{StoreDirectory(path_)};
  Transaction transaction(lock, name, options);
  transaction.ingest().write(storages);
  return transaction.commit(builder.description());
}

std::vector<Version> Store::copy(const std::vector<Ref>& refs, const Store& destination) const {
  return copy_with_report(refs, destination).versions;
}

TransferReport Store::copy_with_report(const std::vector<Ref>& refs, const Store& destination) const {
  const Context context = Context::begin();
  return copy_versions(StoreDirectory(path_, context), refs, StoreDirectory(destination.path_, context));
}

Model Store::open(const Ref& ref, const OpenOptions& options) const {
  Snapshot snapshot = open_snapshot(StoreDirectory(path_), ref.text(), options.mode != Mode::copy);
  Model model = ModelAccess::make(std::make_shared<MappedSource>(std::move(snapshot.model), options.mode),
                                  std::move(snapshot.version));
  if (options.verify) require_sound(model);
  return model;
}

Value Store::load(const Ref& ref, const OpenOptions& options, const Globs& select,
                  const std::string& subtree) const {
  const Model model = open(ref, {options.mode});
  if (options.verify) require_sound(model, globs_within(model, subtree, select));
  return model.tree(select, subtree);
}

std::vector<std::filesystem::path> Store::export_model(const Ref& ref,
                                                       const std::filesystem::path& destination,
                                                       const std::string& format,
                                                       const std::string& subtree) const {
  return mstore::export_model(open(ref), destination, format, subtree);
}

std::filesystem::path Store::checkout(const Ref& ref, const CheckoutOptions& options) const {
  return check_out(open(ref), StoreDirectory(path_), options);
}

std::vector<std::string> Store::names() const {
  const StoreDirectory store(path_);
  return store.exists() ? list_names(store) : std::vector<std::string>();
}

Version Store::resolve(const Ref& ref) const {
  const ParsedRef parsed = parse_ref(ref.text());
  const StoreDirectory store(path_);
  store.require();
  History history = History::read(store, parsed.name);
  return history.version(history.find(parsed));
}

std::vector<Version> Store::log(const std::string& name) const {
  History history = read_history(StoreDirectory(path_), name);
  return edit::log(history);
}

Dict Store::metadata(const Version& version) const {
  const std::optional<Digest> id = Digest::parse(version.id);
  const std::optional<Manifest> manifest = id ? read_manifest(StoreDirectory(path_), *id) : std::nullopt;
  if (!manifest) throw NotFoundError(cat(quote(version.ref()), " is no longer in ", quote(path_.string())));
  return decode_metadata(manifest->description());
}

std::string Store::seal(const Ref& ref) const {
  const StoreDirectory store(path_);
  ChunkHashes hashes(store);
  return seal_text(seal_of(store, *open_snapshot(store, ref.text(), true).model, hashes));
}

Version Store::tag(const Ref& ref, const std::string& tag, const Expect& expect) const {
  check_tag(tag);
  const ParsedRef parsed = parse_ref(ref.text());
  return change_history(StoreDirectory(path_), parsed.name,
                        [&](History& history) { return edit::tag(history, parsed, tag, expect); });
}

Version Store::promote(const Ref& ref, const std::string& tag, const PromoteOptions& options) const {
  check_tag(tag);
  const ParsedRef parsed = parse_ref(ref.text());
  return change_history(StoreDirectory(path_), parsed.name,
                        [&](History& history) { return edit::promote(history, parsed, tag, options); });
}

Version Store::rollback(const std::string& name, const std::string& tag) const {
  check_tag(tag);
  return change_history(StoreDirectory(path_), name,
                        [&](History& history) { return edit::rollback(history, tag); });
}

void Store::untag(const std::string& name, const std::string& tag) const {
  check_tag(tag);
  change_history(StoreDirectory(path_), name, [&](History& history) {
    history.erase_tag(tag);
    return true;
  });
}

std::vector<Version> Store::remove(const Ref& ref, bool all) const {
  const ParsedRef parsed = edit::parse_removal(ref, all);
  return change_history(StoreDirectory(path_), parsed.name,
                        [&](History& history) { return edit::remove(history, parsed, all); });
}

std::vector<Version> Store::prune(const std::string& name, std::size_t keep,
                                  const PruneOptions& options) const {
  const auto change = [&](History& history) { return edit::prune(history, keep, options); };
  if (!options.dry_run) return change_history(StoreDirectory(path_), name, change);
  History history = read_history(StoreDirectory(path_), name);
  return change(history);
}

GcReport Store::gc(const GcOptions& options) const {
  return collect_garbage(StoreDirectory(path_), options);
}

VerifyReport Store::verify(const std::optional<Ref>& ref) const {
  return verify_store(StoreDirectory(path_), ref ? std::optional(ref->text()) : std::nullopt);
}

DiffReport Store::diff(const Ref& a, const Ref& b, bool sizes) const {
  return mstore::diff(open(a), open(b), sizes);
}

UsageReport Store::usage() const {
  return measure_usage(StoreDirectory(path_));
}

}  // namespace mstore
