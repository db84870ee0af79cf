#include <algorithm>
#include <set>
#include <unordered_map>

#include "api/sources.hpp"
#include "arena/mapped_source.hpp"
#include "base/text.hpp"
#include "model/arrangement.hpp"
#include "mstore/store.hpp"
#include "store/snapshot.hpp"
#include "store/transaction.hpp"
#include "tree/decoder.hpp"
#include "tree/edit.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// The base's tree, with tensors that stand for its stored ones without mapping or reading them.
class CarriedTree {
 public:
  explicit CarriedTree(Source& base)
      : base_(base),
        readers_(base.description().tensors.size()),
        storages_(base.description().storages.size()) {
    tree = decode_tree(base.description(), {}, [&](std::uint32_t entry) { return Value(carry(entry)); });
  }

  /// A storage that has lost a tensor must be cut afresh, as a save would cut it, or it would leak the old
  /// bytes.
  void recut_partial_storages() {
    const Description& description = base_.description();
    std::vector<std::uint32_t> survivors(description.storages.size());
    std::vector<bool> counted(description.tensors.size());
    for_each_carried([&](TensorView&, std::uint32_t tensor) {
      if (!counted[tensor]) ++survivors[description.tensors[tensor].storage()];
      counted[tensor] = true;
    });
    std::set<std::uint32_t> partial;
    for_each_carried([&](TensorView& view, std::uint32_t tensor) {
      const TensorRecord record = description.tensor(tensor);
      if (survivors[record.storage] == description.storage(record.storage).tensors()) return;
      const TensorTraits traits = view.traits();
      view = base_.view(record.first_entry);
      view.set_traits(traits);
      partial.insert(record.storage);
    });
    // Their bytes get new hashes, which would bless any damage.
    const Source::Check check = base_.check(std::vector(partial.begin(), partial.end()));
    if (!check.damaged.empty()) throw CorruptError(check.damaged.begin()->second);
  }

  Value tree;

 private:
  TensorView carry(std::uint32_t entry) {
    const fb::Entry& leaf = base_.description().entry(entry);
    const TensorRecord record = base_.description().tensor(leaf.tensor());
    std::shared_ptr<CarriedView>& reader = readers_[leaf.tensor()];
    if (!reader) {
      if (!storages_[record.storage])
        storages_[record.storage] = std::make_shared<StorageData>(base_.data(record.storage));
      reader = std::make_shared<CarriedView>();
      reader->storage = storages_[record.storage];
      reader->offset = record.offset;
      reader->strides.assign(record.strides.begin(), record.strides.end());
      tensor_of_[reader.get()] = leaf.tensor();
    }
    TensorView view = TensorView::deferred(record.dtype, {record.shape.begin(), record.shape.end()}, reader);
    view.set_traits(traits_from(leaf.traits()));
    return view;
  }

  template <typename Visit>
  void for_each_carried(Visit&& visit) {
    for_each_leaf(tree, [&](const std::string&, Value& leaf) {
      auto* view = leaf.get_if<TensorView>();
      const auto found = view != nullptr ? tensor_of_.find(view->reader().get()) : tensor_of_.end();
      if (found != tensor_of_.end()) visit(*view, found->second);
    });
  }

  Source& base_;
  std::vector<std::shared_ptr<CarriedView>> readers_;
  std::vector<std::shared_ptr<const StorageData>> storages_;
  std::unordered_map<const ByteReader*, std::uint32_t> tensor_of_;
};

}  // namespace

Version Store::derive(const Ref& base, const std::optional<std::string>& name, const Changes& changes,
                      const CommitOptions& options) const {
  const ParsedRef parsed = parse_ref(base.text());
  const std::string target = name.value_or(parsed.name);
  check_commit(target, options);
  const StoreDirectory store(path_);
  store.require();
  // The base is opened under the transaction's lock, so that gc cannot move its chunks.
  std::optional<Transaction> transaction(std::in_place, store, target, options);
  const Snapshot snapshot = open_snapshot(store, base.text(), true);
  transaction->carry_from(*snapshot.model);
  if (parsed.kind == ParsedRef::Kind::newest && target == parsed.name && !options.expect.number)
    transaction->expect(snapshot.version);

  MappedSource source(snapshot.model, Mode::readonly);
  CarriedTree carried(source);
  edit_tree(carried.tree, changes.tensors, changes.remove, snapshot.version.ref());
  carried.recut_partial_storages();

  Attachments attachments{decode_metadata(source.description()), changes.attachments.files,
                          changes.attachments.graph};
  if (!attachments.graph && !source.description().graph.empty())
    attachments.graph = decode_graph(source.description());
  for (const Member& member : changes.attachments.metadata.members)
    attachments.metadata.set(member.key, member.value);
  DescriptionBuilder builder(attachments);
  for (const fb::File& file : source.description().files) {
    const std::string file_name(source.description().file_name(file));
    if (!attachments.files.contains(file_name)) builder.attach(file_name, source.data(file.storage()));
  }
  try {
    transaction->write(describe(builder, carried.tree));
  } catch (...) {
    // It may still be writing from the tree's memory.
    transaction.reset();
    throw;
  }
  return transaction->commit(builder.description());
}

}  // namespace mstore
