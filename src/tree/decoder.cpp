#include "tree/decoder.hpp"

#include <bit>
#include <charconv>
#include <numeric>

#include "base/globs.hpp"
#include "base/text.hpp"
#include "mstore/limits.hpp"

namespace mstore {
namespace {

class TreeDecoder {
 public:
  TreeDecoder(const TreeTables& tables, std::span<const fb::Node> nodes, const Globs& select,
              const LeafMaker& make_leaf)
      : tables_(tables), nodes_(nodes), select_(select), make_leaf_(make_leaf) {}

  std::optional<Value> run() {
    Value root;
    const bool kept = decode(next(), select_.empty() ? Want::all : Want::matching, root);
    if (!nodes_.empty()) tables_.damaged("the tree has stray nodes");
    return kept ? std::optional(std::move(root)) : std::nullopt;
  }

 private:
  enum class Want : std::uint8_t { all, matching, plain };

  const fb::Node& next() {
    if (nodes_.empty()) tables_.damaged("the tree ends early");
    const fb::Node& node = nodes_.front();
    nodes_ = nodes_.subspan(1);
    return node;
  }

  /// False if nothing in it is selected.
  bool decode(const fb::Node& node, Want want, Value& out) {
    if (want == Want::matching && (depth_ > 0 || node.kind() < fb::Kind::List) && select_.matches(path_)) {
      want = Want::all;
    }
    if (node.kind() < fb::Kind::List) {
      if (want == Want::matching) return false;
      out = leaf(node, want);
      return true;
    }
    if (node.payload() > nodes_.size()) tables_.damaged("a container has more items than the tree has nodes");
    switch (node.kind()) {
      case fb::Kind::List: return items(node, want, (out = List{}).as<List>().items);
      case fb::Kind::Tuple: return items(node, want, (out = Tuple{}).as<Tuple>().items);
      case fb::Kind::Composite: return composite(node, want, (out = Composite{}).as<Composite>());
      case fb::Kind::Dict:
      case fb::Kind::OrderedDict:
      case fb::Kind::StateDict: return dict(node, want, (out = Dict{}).as<Dict>());
      default:
        throw UnsupportedError(
            cat(quote(tables_.origin), " holds a kind of value from a later mstore; upgrade to read it"));
    }
  }

  bool child(const fb::Node& node, Want want, std::string_view key, Value& out) {
    const std::size_t parent_length = path_.size();
    if (want == Want::matching) path_.append(depth_ > 0 ? "/" : "").append(key);
    if (++depth_ > limits::tree_depth) tables_.damaged("the tree is nested too deeply");
    const bool kept = decode(node, want, out);
    --depth_;
    path_.resize(parent_length);
    return kept;
  }

  Value plain(std::optional<fb::Kind> kind = {}) {
    const fb::Node& node = next();
    if (kind && node.kind() != *kind) tables_.damaged("a composite is malformed");
    Value value;
    child(node, Want::plain, "", value);
    return value;
  }

  bool items(const fb::Node& node, Want want, std::vector<Value>& out) {
    bool kept = want != Want::matching;
    for (std::size_t i = 0; i < node.payload(); ++i) {
      Value item;
      const bool selected = child(next(), want, want == Want::matching ? cat(i) : "", item);
      out.push_back(selected ? std::move(item) : Value());
      kept |= selected;
    }
    return kept;
  }

  bool dict(const fb::Node& node, Want want, Dict& out) {
    out.ordered = node.kind() == fb::Kind::OrderedDict || node.kind() == fb::Kind::StateDict;
    if (node.kind() == fb::Kind::StateDict) out.state_metadata = std::make_shared<Value>(plain());
    if (want != Want::matching && depth_ < 2) out.members.reserve(node.payload());
    for (std::size_t i = 0; i < node.payload(); ++i) {
      const fb::Node& member = next();
      const std::string_view name = tables_.text_at(member.key_offset(), member.key_length());
      Member& added = out.members.emplace_back();
      added.key = key(member.key_kind(), name);
      if (!child(member, want, name, added.value)) out.members.pop_back();
    }
    return want != Want::matching || !out.members.empty();
  }

  bool composite(const fb::Node& node, Want want, Composite& out) {
    if (want == Want::plain) tables_.damaged("a composite lies among plain values");
    out.kind = plain(fb::Kind::Str).as<std::string>();
    out.attrs = plain(fb::Kind::Dict).as<Dict>();
    return dict(node, want, out.parts);
  }

  Key key(fb::KeyKind kind, std::string_view name) const {
    if (kind == fb::KeyKind::Str) return utf8(name);
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(name.begin(), name.end(), number);
    if (kind != fb::KeyKind::Int || error != std::errc() || end != name.end())
      tables_.damaged("a key is malformed");
    return number;
  }

  std::string utf8(std::string_view bytes) const {
    std::string text(bytes);
    if (!is_utf8(text)) tables_.damaged("a string is not UTF-8");
    return text;
  }

  Value leaf(const fb::Node& node, Want want) const {
    const std::uint64_t payload = node.payload();
    const auto bytes = [&] { return tables_.text_at(payload & UINT32_MAX, payload >> 32); };
    switch (node.kind()) {
      case fb::Kind::Bool: return payload != 0;
      case fb::Kind::Int: return static_cast<std::int64_t>(payload);
      case fb::Kind::BigInt: return BigInt{std::string(bytes())};
      case fb::Kind::Float: return std::bit_cast<double>(payload);
      case fb::Kind::Str: return utf8(bytes());
      case fb::Kind::Bytes: return Bytes(std::string(bytes()));
      case fb::Kind::Scalar: return scalar(bytes());
      case fb::Kind::DType: return DTypeValue{tables_.dtype(payload & 255), (payload & 256) != 0};
      case fb::Kind::Tensor:
        if (want == Want::plain) tables_.damaged("a tensor lies among plain values");
        tables_.entry(payload);
        return make_leaf_(static_cast<std::uint32_t>(payload));
      default: return {};
    }
  }

  Scalar scalar(std::string_view bytes) const {
    if (bytes.empty()) tables_.damaged("a scalar is malformed");
    Scalar value{tables_.dtype(static_cast<unsigned char>(bytes[0]))};
    if (bytes.size() != 1 + info(value.dtype).size()) tables_.damaged("a scalar is malformed");
    std::memcpy(value.bytes.data(), bytes.data() + 1, bytes.size() - 1);
    return value;
  }

  const TreeTables& tables_;
  std::span<const fb::Node> nodes_;
  GlobSet select_;
  const LeafMaker& make_leaf_;
  std::string path_;
  std::size_t depth_ = 0;
};

}  // namespace

Value decode_tree(const TreeTables& tables, const Globs& select, const LeafMaker& make_leaf) {
  std::optional<Value> tree = TreeDecoder(tables, tables.tree, select, make_leaf).run();
  if (!tree) {
    const std::vector<std::string> names = tables.names();
    const std::string anywhere = cat("*", select.front(), "*");
    const bool partial =
        std::ranges::any_of(names, [&](const auto& name) { return matches_any({anywhere}, name); });
    throw NotFoundError(cat("nothing in ", tables.subject(), " matches ", quote_some(select),
                            partial ? cat("; to match part of a name, write ", quote(anywhere))
                                    : cat("; its tensors are ", quote_some(names))));
  }
  return std::move(*tree);
}

Dict decode_metadata(const TreeTables& tables) {
  const LeafMaker refuse = [&](std::uint32_t) -> Value { tables.damaged("the metadata holds a tensor"); };
  Value metadata = TreeDecoder(tables, tables.metadata, {}, refuse).run().value_or(Value());
  if (metadata.get_if<Dict>() == nullptr) tables.damaged("the metadata is not a dict");
  return std::move(metadata.as<Dict>());
}

std::vector<std::uint32_t> select_entries(const TreeTables& tables, const Globs& select) {
  std::vector<std::uint32_t> entries(select.empty() ? tables.entries.size() : 0);
  std::iota(entries.begin(), entries.end(), 0);
  if (select.empty()) return entries;
  decode_tree(tables, select, [&](std::uint32_t entry) {
    entries.push_back(entry);
    return Value();
  });
  return entries;
}

}  // namespace mstore
