#include "sharded/offer.hpp"

#include <map>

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

class OfferEncoder {
 public:
  OfferEncoder(WireWriter& out, std::vector<TensorView>& tensors) : out_(out), tensors_(tensors) {}

  void add(const Holding& holding) {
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

    put_path(out_, holding.path);
    out_.put(holding.is_replica);
    out_.put(holding.position.has_value());
    const bool is_whole = !holding.position || holding.position->whole == leaves[0]->shape();
    out_.put(is_whole ? fingerprint(value, leaves) : Digest());
    out_.put(is_whole ? sample(leaves) : Digest());
    out_.put_text(holding.is_replica ? std::string_view() : value);
    out_.put<std::uint64_t>(leaves.size());
    for (const TensorView* leaf : leaves)
      add_tensor(name, *leaf,
                 holding.position.value_or(Holding::Position{leaf->shape(), Dims(leaf->rank())}));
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

  void add_tensor(const std::string& name, const TensorView& tensor, const Holding::Position& position) {
    const Dims box = Box::numbers_for(name, tensor.dtype(), position.whole, position.offsets, tensor.shape());
    Dims strides = tensor.strides();
    for (std::size_t i = 0; i < strides.size(); ++i) strides[i] = tensor.shape()[i] > 1 ? strides[i] : 0;
    const void* memory = tensor.reader() ? static_cast<const void*>(tensor.reader().get()) : tensor.data();
    const auto number = static_cast<std::uint32_t>(tensors_.size());
    tensors_.push_back(tensor);

    out_.put(tensor.dtype());
    out_.put(tensor.traits());
    out_.put_list(position.whole);
    out_.put_list(box);
    out_.put(originals_.try_emplace({memory, tensor.dtype(), box, std::move(strides)}, number).first->second);
  }

  WireWriter& out_;
  std::vector<TensorView>& tensors_;
  std::map<std::tuple<const void*, DType, Dims, Dims>, std::uint32_t> originals_;
};

}  // namespace

std::string path_text(const TreePath& path) {
  std::vector<std::string> keys;
  for (const Key& key : path) keys.push_back(key_text(key));
  return join(keys, "/");
}

void Offer::encode(WireWriter& out, std::span<const Holding> holdings, std::vector<TensorView>& tensors) {
  OfferEncoder encoder(out, tensors);
  for (const Holding& holding : holdings) encoder.add(holding);
}

Offer::Item Offer::decode_item(WireReader& in) {
  Item item{get_path(in),     in.get<bool>(),   in.get<bool>(),
            in.get<Digest>(), in.get<Digest>(), std::string(in.get_text())};
  item.tensors.resize(in.get<std::uint64_t>());
  for (Tensor& tensor : item.tensors) {
    tensor = {in.get<DType>(), in.get<TensorTraits>(), in.get_list<std::int64_t>(),
              in.get_list<std::int64_t>(), in.get<std::uint32_t>()};
  }
  return item;
}

Value Offer::decode_value(std::string_view value, const std::function<Value(std::uint32_t)>& make_tensor) {
  WireReader in(value);
  const auto nodes = in.get_list<fb::Node>();
  const auto entries = in.get_list<fb::Entry>();
  Value wrapped = decode_tree({nodes, {}, entries, {}, in.get_text(), "a rank's state"}, {}, make_tensor);
  return std::move(wrapped.as<Dict>().members[0].value);
}

}  // namespace mstore::sharded
