#include "sharded/survey.hpp"

#include <array>
#include <numeric>
#include <stdexcept>

#include "mstore/limits.hpp"

namespace mstore::sharded {
namespace {

/// Replicas that were all given count once.
void drop_repeats(Sharding& sharding) {
  const auto precedes = [&](std::size_t a, std::size_t b) {
    return std::ranges::lexicographical_compare(sharding.numbers(a), sharding.numbers(b));
  };
  std::vector<std::size_t> order(sharding.holders.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, precedes);
  Sharding distinct{sharding.dtype, sharding.size};
  for (std::size_t i = 0; i < order.size(); ++i) {
    if (i == 0 || precedes(order[i - 1], order[i]))
      distinct.add(sharding.holders[order[i]], sharding.numbers(order[i]));
  }
  sharding = std::move(distinct);
}

/// The sum, over a block, of a weight for each position that is as good as random. So the sums of blocks add
/// up to the whole's only if they have each position once.
std::uint64_t weigh(DimsView offsets, DimsView lengths) {
  std::uint64_t weight = 1;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const auto up_to = [&](std::int64_t position) {
      const std::array point{static_cast<std::int64_t>(i), position};
      // The position keeps a low bit in most of the factors, so that their product does not lose all of its.
      return Digest::of(std::as_bytes(std::span(point))).low * 2 + static_cast<std::uint64_t>(position);
    };
    weight *= up_to(offsets[i] + lengths[i]) - up_to(offsets[i]);
  }
  return weight;
}

void require_exact_cover(const std::string& name, const Sharding& sharding) {
  std::uint64_t bytes = 0;
  std::uint64_t weight = 0;
  for (std::size_t i = 0; i < sharding.holders.size(); ++i) {
    bytes += sharding.box(i).size();
    weight += weigh(sharding.box(i).offsets(), sharding.box(i).lengths());
  }
  if (bytes != sharding.size) {
    throw ArgumentError(cat("the shards of ", quote(name), " have ", bytes, " bytes, and the whole has ",
                            sharding.size, "; every rank that holds a part must take part in the save"));
  }
  if (bytes == 0) return;
  const DimsView whole = sharding.box(0).whole();
  if (weight != weigh(Dims(whole.size()), whole))
    throw ArgumentError(cat("the shards of ", quote(name), " overlap, and leave a gap"));
}

}  // namespace

struct Survey::Whole final : ByteReader {
  void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    throw std::logic_error("the coordinator reads no sharded tensor");
  }

  Dims shape;
  TensorTraits traits;
  /// Mutable for `take_sharding`, to which a storage shows its reader as const.
  mutable Sharding sharding;
  /// How many shards have been offered that are not empty, replicas too.
  std::size_t offers = 0;
  /// What each of those is also a shard of, if that is one tensor.
  Whole* original = nullptr;
  /// Set once it is in the tree: itself, or what it is tied to.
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
  if (node->name.empty()) node->name = path_text(path);
  return *node;
}

void Survey::add(std::uint32_t rank, WireReader& in) {
  std::vector<Whole*> numbered;
  while (!in.at_end()) add_item(rank, Offer::decode_item(in), numbered);
}

void Survey::add_item(std::uint32_t rank, Offer::Item item, std::vector<Whole*>& numbered) {
  Node& node = node_at(item.path);
  const auto compare = [&](Digest& known, const Digest& given) {
    if (given == Digest()) return;
    node.is_disputed |= known != Digest() && known != given;
    known = given;
  };
  compare(node.fingerprint, item.fingerprint);
  compare(node.sample, item.sample);
  const bool is_first = !item.is_replica && node.encoded.empty();
  // Of a whole value that several ranks give, all is taken from one.
  const bool is_taken = is_first || (!item.is_replica && item.is_shard);
  if (is_first) node.encoded = std::move(item.value);
  for (std::size_t i = 0; i < item.tensors.size(); ++i) {
    if (i == node.tensors.size()) node.tensors.push_back(std::make_shared<Whole>());
    Whole& whole = *numbered.emplace_back(node.tensors[i].get());
    const Offer::Tensor& shard = item.tensors[i];
    const bool is_empty = Box(shard.box).size() == 0;
    if (!is_empty) {
      Whole* original = numbered.at(shard.original);
      whole.original = whole.offers++ == 0 || whole.original == original ? original : nullptr;
    }
    if (!is_taken) continue;
    if (is_first) {
      whole.shape = shard.shape;
      whole.traits = shard.traits;
      whole.sharding = {shard.dtype, element_count(Box(shard.box).whole())};
    } else if (shard.shape != whole.shape || shard.dtype != whole.sharding.dtype) {
      throw ArgumentError(cat(quote(node.name), " is ", info(shard.dtype).name, shape_text(shard.shape),
                              " on rank ", rank, ", and ", info(whole.sharding.dtype).name,
                              shape_text(whole.shape), " on another"));
    }
    if (is_empty) continue;
    whole.sharding.add({rank, static_cast<std::uint32_t>(numbered.size() - 1)}, shard.box);
  }
}

std::optional<Value> Survey::value_of(const Node& node) {
  if (node.kind == Node::Kind::value) {
    if (node.encoded.empty()) return {};
    return Offer::decode_value(node.encoded, [&](std::uint32_t position) {
      const std::shared_ptr<Whole>& whole = node.tensors.at(position);
      drop_repeats(whole->sharding);
      require_exact_cover(node.name, whole->sharding);
      // Otherwise the original may come from a rank where it is not this tensor, and has other values.
      const bool is_tied = whole->original != nullptr && whole->original->offers == whole->offers;
      std::shared_ptr<Whole> stored = is_tied ? whole->original->stored_as.lock() : nullptr;
      // Plain tensors that differ from rank to rank may differ in shape too.
      if (!stored || stored->shape != whole->shape || stored->sharding.dtype != whole->sharding.dtype)
        stored = whole;
      whole->stored_as = stored;
      TensorView view = TensorView::deferred(whole->sharding.dtype, whole->shape, stored);
      view.set_traits(whole->traits);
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

Sharding Survey::take_sharding(const StorageData& storage) {
  return std::move(static_cast<const Whole&>(*storage.reader).sharding);
}

std::vector<std::string> Survey::disputed() const {
  std::vector<std::string> names;
  for (const Node& node : nodes_) {
    if (node.is_disputed && !node.encoded.empty()) names.push_back(node.name);
  }
  return names;
}

}  // namespace mstore::sharded
