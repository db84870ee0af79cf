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

  Digest digest() const { return Digest::of(bytes_of(bytes_)); }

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

}  // namespace

Digest model_id(const Description& description, std::span<const Digest> chunks) {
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
  return out.digest();
}

}  // namespace mstore
