#include "api/sources.hpp"
#include "arena/mapped_source.hpp"
#include "model/carried_tree.hpp"
#include "mstore/store.hpp"
#include "store/snapshot.hpp"
#include "store/transaction.hpp"
#include "tree/decoder.hpp"
#include "tree/edit.hpp"

namespace mstore {
namespace {

/// The base's metadata and graph with `changes`, and only the changed files.
Attachments changed_attachments(const Description& base, const Attachments& changes) {
  Attachments all{decode_metadata(base), changes.files, changes.graph};
  set_members(all.metadata, changes.metadata);
  if (!all.graph && !base.graph.empty()) all.graph = decode_graph(base);
  return all;
}

void carry_files(const Source& base, const Attachments& changes, DescriptionBuilder& builder) {
  for (const fb::File& file : base.description().files) {
    const std::string name(base.description().file_name(file));
    if (!changes.files.contains(name)) builder.attach(name, base.data(file.storage()));
  }
}

}  // namespace

Version Store::derive(const Ref& base, const std::optional<std::string>& name, const Changes& changes,
                      const CommitOptions& options) const {
  const ParsedRef parsed = parse_ref(base.text());
  const std::string target = name.value_or(parsed.name);
  check_commit(target, options);
  const StoreDirectory store(path_);
  store.require();

  // The base is opened under the lock, so that gc cannot move its chunks.
  ChangeLock lock(store);
  const Snapshot snapshot = open_snapshot(store, base.text(), true);
  MappedSource source(snapshot.model, Mode::readonly);
  CarriedTree carried(source);
  edit_tree(carried.tree, changes.tensors, changes.remove, snapshot.version.ref());
  carried.recut_partial_storages();
  DescriptionBuilder builder(changed_attachments(source.description(), changes.attachments));
  carry_files(source, changes.attachments, builder);
  const std::vector<StorageData> storages = describe(builder, carried.tree);

  const bool onto_itself = parsed.kind == ParsedRef::Kind::newest && target == parsed.name;
  const Expect expect = onto_itself && !options.expect.number ? snapshot.version : options.expect;
  Transaction transaction(lock, target, {options.tags, expect, options.direct});
  transaction.ingest().carry_from(*snapshot.model);
  transaction.ingest().write(storages);
  return transaction.commit(builder.description());
}

}  // namespace mstore
