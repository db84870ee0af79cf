#include "model/model_id.hpp"

#include "base/text.hpp"

namespace mstore {
namespace {

class Encoding {
 public:
  explicit Encoding(const Description& description) : description_(description) {}

  /// Unsigned LEB128.
  void number(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_ += static_cast<char>(value | 0x80);
    bytes_ += static_cast<char>(value);
  }
  void string(std::string_view text) {
    number(text.size());
    bytes_ += text;
  }
  void digests(std::span<const Digest> chunks) { bytes_ += text_of(std::as_bytes(chunks)); }

  void nodes(std::span<const fb::Node> all) {
    number(all.size());
    for (const fb::Node& node : all) {
      number(static_cast<std::uint64_t>(node.key_kind()));
      string(description_.text_at(node.key_offset(), node.key_length()));
      number(static_cast<std::uint64_t>(node.kind()));
      payload(node);
    }
  }

  void graph(const GraphTables& tables) {
    const auto numbers = [&](std::initializer_list<std::uint64_t> values) {
      for (const std::uint64_t value : values) number(value);
    };
    const auto plain = [&](const auto& values) {
      number(values.size());
      for (const auto value : values) number(static_cast<std::uint64_t>(value));
    };
    number(tables.scopes.size());
    for (const fb::GraphScope& scope : tables.scopes) numbers({scope.attrs(), scope.nodes(), scope.heads()});
    number(tables.attrs.size());
    for (const fb::GraphAttr& attr : tables.attrs)
      numbers({static_cast<std::uint64_t>(attr.kind()), attr.items()});
    number(tables.nodes.size());
    for (const fb::GraphNode& node : tables.nodes)
      numbers({node.outputs(), node.attrs(), node.inputs(), node.control_deps(), node.subgraphs()});
    number(tables.entries.size());
    for (const fb::GraphEntry& entry : tables.entries)
      numbers({entry.node(), entry.output(), entry.version()});
    plain(tables.control_deps);
    plain(tables.integers);
    plain(tables.strings);
    string(tables.text);
  }

  std::string take() { return std::move(bytes_); }

 private:
  void payload(const fb::Node& node) {
    switch (node.kind()) {
      case fb::Kind::BigInt:
      case fb::Kind::Str:
      case fb::Kind::Bytes:
      case fb::Kind::Scalar:
        return string(description_.text_at(node.payload() & UINT32_MAX, node.payload() >> 32));
      case fb::Kind::Tensor:
        number(description_.entry(node.payload()).tensor());
        return number(description_.entry(node.payload()).traits());
      default: return number(node.payload());
    }
  }

  const Description& description_;
  std::string bytes_;
};

std::string canonical_encoding(const Description& description, std::span<const Digest> chunks) {
  Encoding out(description);
  out.string("mstore model 1");
  out.nodes(description.tree);
  out.nodes(description.metadata);

  out.number(description.tensors.size());
  for (std::size_t i = 0; i < description.tensors.size(); ++i) {
    const TensorRecord tensor = description.tensor(i);
    out.number(static_cast<std::uint64_t>(tensor.dtype));
    out.number(tensor.storage);
    out.number(tensor.offset);
    out.number(tensor.shape.size());
    for (const DimsView dims : {tensor.shape, tensor.strides}) {
      for (const std::int64_t value : dims) out.number(static_cast<std::uint64_t>(value));
    }
  }

  out.number(description.storages.size());
  for (std::size_t i = 0; i < description.storages.size(); ++i) {
    const fb::Storage& storage = description.storage(i);
    out.number(storage.size());
    out.digests(chunks.subspan(storage.first_chunk(), chunk_count(storage.size())));
  }

  out.number(description.files.size());
  for (const fb::File& file : description.files) {
    out.string(description.file_name(file));
    out.number(file.storage());
  }
  if (!description.graph.empty()) out.graph(description.graph);
  return out.take();
}

}  // namespace

Digest model_id(const Description& description, std::span<const Digest> chunks) {
  return Digest::of(bytes_of(canonical_encoding(description, chunks)));
}

Sha256 model_seal(const Description& description, std::span<const Digest> chunks,
                  std::span<const Sha256> hashes) {
  const Sha256 described = Sha256::of(bytes_of(canonical_encoding(description, chunks)));
  return Sha256Stream().add(std::as_bytes(std::span(&described, 1))).add(std::as_bytes(hashes)).finish();
}

}  // namespace mstore
