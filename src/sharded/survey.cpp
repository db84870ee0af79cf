#include "sharded/survey.hpp"

#include <stdexcept>
#include <unordered_map>

#include "mstore/limits.hpp"

namespace mstore::sharded {

struct Survey::Whole final : ByteReader {
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    throw std::logic_error("the coordinator reads no sharded tensor");
  }

  /// But for its `original`, which is a number only within one offer.
  Offer::Tensor offered;
  Whole* original = nullptr;
  Plan::Storage planned{};
  /// Of itself and those whose original it is, the first in the tree.
  std::weak_ptr<Whole> stored_as;
};

Survey::Node& Survey::node_at(const TreePath& path) {
  if (path.empty() || path.size() > limits::tree_depth)
    throw UnsupportedError(cat("cannot save ", quote(path_text(path)), ": it must have from 1 to ",
                               limits::tree_depth, " keys"));
  const auto require_kind = [&](Node& node, Node::Kind kind) {
    if (node.kind != Node::Kind::unknown && node.kind != kind)
      throw ArgumentError(cat("the ranks' trees differ in shape on the way to ", quote(path_text(path))));
    node.kind = kind;
  };
  Node* node = &nodes_[0];
  for (const Key& key : path) {
    require_kind(*node, key.index() == 0 ? Node::Kind::dict : Node::Kind::list);
    if (key.index() == 1 && static_cast<std::uint64_t>(std::get<1>(key)) >= limits::tree_nodes)
      throw UnsupportedError(cat("cannot save ", quote(path_text(path)), ": no list has such a position"));
    Node*& child = node->by_key[key];
    if (child == nullptr) node->children.emplace_back(key, child = &nodes_.emplace_back());
    node = child;
  }
  require_kind(*node, Node::Kind::value);
  if (node->item.path.empty()) node->item.path = path;
  return *node;
}

void Survey::add(std::uint32_t rank, std::span<const Holding> holdings, OwnShards& own) {
  add(Offer::of(rank, holdings, lists_, own));
}

void Survey::merge(WireReader& in) {
  add(Offer::decode(in, lists_));
}

void Survey::add(Offer offer) {
  // All are numbered first, since a tensor's original may come after it.
  std::vector<Node*> nodes;
  std::vector<Whole*> numbered;
  for (const Offer::Item& item : offer.items) {
    Node& node = *nodes.emplace_back(&node_at(item.path));
    for (std::size_t i = 0; i < item.tensors.size(); ++i) {
      if (i == node.tensors.size()) node.tensors.push_back(std::make_shared<Whole>());
      numbered.push_back(node.tensors[i].get());
    }
  }
  for (std::size_t i = 0; i < nodes.size(); ++i) add_item(*nodes[i], std::move(offer.items[i]), numbered);
}

void Survey::add_item(Node& node, Offer::Item item, std::span<Whole* const> numbered) {
  Offer::Item& known = node.item;
  known.is_disputed |= item.is_disputed;
  for (const auto digest : {&Offer::Item::fingerprint, &Offer::Item::sample}) {
    if (item.*digest == Digest()) continue;
    known.is_disputed |= known.*digest != Digest() && known.*digest != item.*digest;
    known.*digest = item.*digest;
  }
  const bool is_first = !item.value.empty() && known.value.empty();
  // Of a whole value that several ranks give, all is taken from one.
  const bool adds_shards = !item.value.empty() && !is_first && item.is_shard;
  if (is_first) {
    known.value = std::move(item.value);
    known.is_shard = item.is_shard;
    known.giver = item.giver;
  }
  for (std::size_t i = 0; i < item.tensors.size(); ++i) {
    Whole& whole = *node.tensors[i];
    const Offer::Tensor& given = item.tensors[i];
    if (given.holders > 0) {
      Whole* original = given.original == Offer::no_original ? nullptr : numbered[given.original];
      whole.original = whole.offered.holders == 0 || whole.original == original ? original : nullptr;
      whole.offered.holders += given.holders;
    }
    if (is_first) {
      whole.offered = {given.dtype, given.traits, given.shape, given.shards, whole.offered.holders};
    } else if (adds_shards) {
      if (given.shape != whole.offered.shape || given.dtype != whole.offered.dtype) {
        throw ArgumentError(cat(quote(path_text(known.path)), " is ", info(given.dtype).name,
                                shape_text(given.shape), " on rank ", item.giver, ", and ",
                                info(whole.offered.dtype).name, shape_text(whole.offered.shape), " on rank ",
                                known.giver));
      }
      whole.offered.shards = lists_.join(whole.offered.shards, given.shards);
    }
  }
}

void Survey::encode(WireWriter& out) const {
  std::unordered_map<const Whole*, std::uint32_t> numbers{{nullptr, Offer::no_original}};
  for (std::uint32_t count = 0; const Node& node : nodes_) {
    for (const std::shared_ptr<Whole>& whole : node.tensors) numbers[whole.get()] = count++;
  }
  Offer offer;
  for (const Node& node : nodes_) {
    if (node.kind != Node::Kind::value) continue;
    Offer::Item& item = offer.items.emplace_back(node.item);
    for (const std::shared_ptr<Whole>& whole : node.tensors)
      item.tensors.emplace_back(whole->offered).original = numbers.at(whole->original);
  }
  offer.encode(out, lists_);
}

std::uint32_t Survey::number_sharding(const Whole& whole, const TreePath& path) {
  const std::uint64_t size = checked_nbytes(whole.offered.dtype, whole.offered.shape).value_or(0);
  const auto [known, fresh] = sharding_numbers_.try_emplace({whole.offered.shards, size},
                                                            static_cast<std::uint32_t>(shardings_.size()));
  if (fresh) shardings_.push_back(lists_.sharding(whole.offered.shards, path_text(path), size));
  return known->second;
}

std::optional<Value> Survey::value_of(const Node& node) {
  if (node.kind == Node::Kind::value) {
    if (node.item.value.empty()) return {};
    return Offer::decode_value(node.item.value, [&](std::uint32_t position) {
      const std::shared_ptr<Whole>& whole = node.tensors.at(position);
      const Offer::Tensor& offered = whole->offered;
      whole->planned = {OwnShards::key(node.item.path, position), offered.dtype,
                        number_sharding(*whole, node.item.path)};
      // Otherwise the original may come from a rank where it is not this tensor, and has other values.
      const bool is_tied = whole->original != nullptr && whole->original->offered.holders == offered.holders;
      std::weak_ptr<Whole>& stored_as = (is_tied ? *whole->original : *whole).stored_as;
      if (stored_as.expired()) stored_as = whole;
      std::shared_ptr<Whole> stored = stored_as.lock();
      // Plain tensors that differ from rank to rank may differ in shape too.
      if (stored->offered.shape != offered.shape || stored->offered.dtype != offered.dtype) stored = whole;
      TensorView view = TensorView::deferred(offered.dtype, offered.shape, stored);
      view.set_traits(offered.traits);
      return Value(std::move(view));
    });
  }
  Dict dict;
  List list;
  for (const auto& [key, child] : node.children) {
    std::optional<Value> value = value_of(*child);
    if (!value) continue;
    if (node.kind == Node::Kind::dict) {
      dict.append(key, std::move(*value));
      continue;
    }
    const auto position = static_cast<std::size_t>(std::get<std::int64_t>(key));
    list.items.resize(std::max(list.items.size(), position + 1));
    list.items[position] = std::move(*value);
  }
  if (!list.items.empty()) return list;
  return dict.members.empty() ? std::nullopt : std::optional<Value>(std::move(dict));
}

Value Survey::tree() {
  return value_of(nodes_[0]).value_or(Dict());
}

Plan Survey::plan(std::span<const StorageData> storages) {
  Plan made{.shardings = std::move(shardings_)};
  for (const StorageData& storage : storages)
    made.storages.push_back(static_cast<const Whole&>(*storage.reader).planned);
  return made;
}

std::vector<std::string> Survey::disputed() const {
  std::vector<std::string> names;
  for (const Node& node : nodes_) {
    if (node.item.is_disputed && !node.item.value.empty()) names.push_back(path_text(node.item.path));
  }
  return names;
}

}  // namespace mstore::sharded
