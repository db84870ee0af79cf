#include "sharded/offer.hpp"

#include "sharded/box.hpp"
#include "tree/decoder.hpp"
#include "tree/names.hpp"

namespace mstore::sharded {
namespace {

/// Enough for any generator's random state.
constexpr std::uint64_t fingerprinted_bytes = 16 << 10;
/// Every rank reads this much of each replica, so more would soon cost more than its share of the writing.
constexpr std::uint64_t sampled_pages = 256;
constexpr std::uint64_t sampled_page_bytes = 4 << 10;

void put_path(WireWriter& out, const TreePath& path) {
  out.put<std::uint64_t>(path.size());
  for (const Key& key : path) {
    out.put(key.index() == 0);
    key.index() == 0 ? out.put_text(std::get<std::string>(key)) : out.put(std::get<std::int64_t>(key));
  }
}

TreePath get_path(WireReader& in) {
  TreePath path(in.get<std::uint64_t>());
  for (Key& key : path) key = in.get<bool>() ? Key(std::string(in.get_text())) : Key(in.get<std::int64_t>());
  return path;
}

class ItemMaker {
 public:
  ItemMaker(std::uint32_t rank, ShardLists& lists, OwnShards& own) : rank_(rank), lists_(lists), own_(own) {}

  Offer::Item make(const Holding& holding) {
    const std::string name = path_text(holding.path);
    if (holding.position && holding.value.get_if<TensorView>() == nullptr)
      throw UnsupportedError(cat("cannot save ", quote(name), ": only a dense tensor can be sharded"));
    // As a dict's only member, so that a refusal names it.
    TreeEncoder encoder;
    encoder.encode(Dict(), nullptr);
    encoder.nodes[0].mutate_payload(1);
    const Key key = name;
    const std::vector<const TensorView*> leaves = encoder.encode(holding.value, &key);
    WireWriter tables;
    tables.put_list(encoder.nodes);
    tables.put_list(encoder.entries);
    tables.put_text(encoder.text);
    const std::string value = tables.take();

    Offer::Item item{.path = holding.path, .is_shard = holding.position.has_value(), .giver = rank_};
    if (!holding.position || holding.position->whole == leaves[0]->shape()) {
      item.fingerprint = fingerprint(value, leaves);
      item.sample = sample(leaves);
    }
    if (!holding.is_replica) item.value = value;
    for (const TensorView* leaf : leaves)
      item.tensors.push_back(make_tensor(name, holding, item.tensors.size(), *leaf));
    return item;
  }

 private:
  static Digest fingerprint(std::string bytes, std::span<const TensorView* const> leaves) {
    for (const TensorView* leaf : leaves) {
      bytes += cat(info(leaf->dtype()).name, shape_text(leaf->shape()));
      const std::size_t start = bytes.size();
      bytes.resize(start + std::min(leaf->nbytes(), fingerprinted_bytes));
      leaf->read(0, std::as_writable_bytes(std::span(bytes)).subspan(start));
    }
    return Digest::of(bytes_of(bytes));
  }

  /// Of pages that lie evenly apart, from the first to the last.
  static Digest sample(std::span<const TensorView* const> leaves) {
    std::vector<std::byte> bytes;
    for (const TensorView* leaf : leaves) {
      if (leaf->reader()) return {};
      if (leaf->nbytes() <= fingerprinted_bytes) continue;
      const std::uint64_t pages = divide_up(leaf->nbytes(), sampled_page_bytes);
      const std::uint64_t taken = std::min(pages, sampled_pages);
      for (std::uint64_t i = 0; i < taken; ++i) {
        const std::uint64_t offset = i * (pages - 1) / (taken - 1) * sampled_page_bytes;
        const std::size_t start = bytes.size();
        bytes.resize(start + std::min(leaf->nbytes() - offset, sampled_page_bytes));
        leaf->read(offset, std::span(bytes).subspan(start));
      }
    }
    return Digest::of(bytes);
  }

  Offer::Tensor make_tensor(const std::string& name, const Holding& holding, std::size_t position,
                            const TensorView& tensor) {
    const auto [whole, offsets] =
        holding.position.value_or(Holding::Position{tensor.shape(), Dims(tensor.rank())});
    const Dims box = Box::numbers_for(name, tensor.dtype(), whole, offsets, tensor.shape());
    const std::uint32_t number = count_++;
    Offer::Tensor offered{tensor.dtype(), tensor.traits(), whole};
    if (Box(box).size() == 0) return offered;

    Dims strides = tensor.strides();
    for (std::size_t i = 0; i < strides.size(); ++i) strides[i] = tensor.shape()[i] > 1 ? strides[i] : 0;
    const void* memory = tensor.reader() ? static_cast<const void*>(tensor.reader().get()) : tensor.data();
    offered.holders = 1;
    offered.original =
        originals_.try_emplace({memory, tensor.dtype(), box, std::move(strides)}, number).first->second;
    if (holding.is_replica) return offered;
    offered.shards = lists_.single(rank_, box);
    own_.add(OwnShards::key(holding.path, position), box, tensor);
    return offered;
  }

  const std::uint32_t rank_;
  ShardLists& lists_;
  OwnShards& own_;
  std::uint32_t count_ = 0;
  std::map<std::tuple<const void*, DType, Dims, Dims>, std::uint32_t> originals_;
};

}  // namespace

std::string path_text(const TreePath& path) {
  std::vector<std::string> keys;
  for (const Key& key : path) keys.push_back(key_text(key));
  return join(keys, "/");
}

std::string OwnShards::key(const TreePath& path, std::uint64_t position) {
  WireWriter out;
  put_path(out, path);
  out.put(position);
  return out.take();
}

void OwnShards::add(std::string key, Dims box, const TensorView& shard) {
  shards_.try_emplace({std::move(key), std::move(box)}, shard);
}

const TensorView* OwnShards::find(const std::string& key, DimsView box) const {
  return &shards_.at({key, Dims(box.begin(), box.end())});
}

Offer Offer::of(std::uint32_t rank, std::span<const Holding> holdings, ShardLists& lists, OwnShards& own) {
  ItemMaker maker(rank, lists, own);
  Offer offer;
  for (const Holding& holding : holdings) offer.items.push_back(maker.make(holding));
  return offer;
}

void Offer::encode(WireWriter& out, const ShardLists& lists) const {
  lists.encode(out);
  for (const Item& item : items) {
    put_path(out, item.path);
    out.put(item.is_shard);
    out.put(item.is_disputed);
    out.put(item.fingerprint);
    out.put(item.sample);
    out.put_text(item.value);
    out.put(item.giver);
    out.put<std::uint64_t>(item.tensors.size());
    for (const Tensor& tensor : item.tensors) {
      out.put(tensor.dtype);
      out.put(tensor.traits);
      out.put_list(tensor.shape);
      out.put(tensor.shards);
      out.put(tensor.holders);
      out.put(tensor.original);
    }
  }
}

Offer Offer::decode(WireReader& in, ShardLists& lists) {
  const std::vector<ShardLists::Id> ids = lists.merge(in);
  Offer offer;
  while (!in.at_end()) {
    Item& item =
        offer.items.emplace_back(Item{get_path(in), in.get<bool>(), in.get<bool>(), in.get<Digest>(),
                                      in.get<Digest>(), std::string(in.get_text()), in.get<std::uint32_t>()});
    item.tensors.resize(in.get<std::uint64_t>());
    for (Tensor& tensor : item.tensors) {
      tensor = {in.get<DType>(),
                in.get<TensorTraits>(),
                in.get_list<std::int64_t>(),
                ids.at(in.get<ShardLists::Id>()),
                in.get<std::uint64_t>(),
                in.get<std::uint32_t>()};
    }
  }
  return offer;
}

Value Offer::decode_value(std::string_view value, const std::function<Value(std::uint32_t)>& make_tensor) {
  WireReader in(value);
  const auto nodes = in.get_list<fb::Node>();
  const auto entries = in.get_list<fb::Entry>();
  Value wrapped = decode_tree({nodes, {}, entries, {}, in.get_text(), "a rank's state"}, {}, make_tensor);
  return std::move(wrapped.as<Dict>().members[0].value);
}

}  // namespace mstore::sharded
