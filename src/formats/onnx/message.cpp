#include "formats/onnx/message.hpp"

#include <algorithm>
#include <array>
#include <protozero/buffer_string.hpp>
#include <protozero/varint.hpp>

#include "base/arithmetic.hpp"
#include "formats/io/proto_reader.hpp"
#include "formats/io/refusal.hpp"

namespace mstore::onnx {
namespace {

/// As in the protobuf library. A subgraph takes three.
constexpr std::size_t deepest_message = 100;

enum class Proto : std::uint8_t { model, graph, node, attribute, function, training, sparse, tensor };

struct Nesting {
  Proto outer;
  std::uint32_t tag;
  Proto inner;
};

/// The fields that can lead to a tensor.
constexpr auto nestings = std::to_array<Nesting>({
    {Proto::model, model_field::graph, Proto::graph},
    {Proto::model, 20, Proto::training},
    {Proto::model, 25, Proto::function},
    {Proto::graph, graph_field::node, Proto::node},
    {Proto::graph, graph_field::initializer, Proto::tensor},
    {Proto::graph, 15, Proto::sparse},
    {Proto::node, 5, Proto::attribute},
    {Proto::attribute, 5, Proto::tensor},
    {Proto::attribute, 6, Proto::graph},
    {Proto::attribute, 10, Proto::tensor},
    {Proto::attribute, 11, Proto::graph},
    {Proto::attribute, 22, Proto::sparse},
    {Proto::attribute, 23, Proto::sparse},
    {Proto::function, 7, Proto::node},
    {Proto::function, 11, Proto::attribute},
    {Proto::training, 1, Proto::graph},
    {Proto::training, 2, Proto::graph},
    {Proto::sparse, 1, Proto::tensor},
    {Proto::sparse, 2, Proto::tensor},
});

/// The start of the first such field, for use in a name.
std::string_view first_text(Stretch message, std::uint32_t tag) {
  Stretch found;
  for_each_field(message, [&](const Field& field) {
    if (field.tag == tag && field.is_delimited && found.empty()) found = field.payload;
  });
  return found.head(1024);
}

/// An attribute's tensor is named after its node's first output, and a Constant's value is that output.
std::string name_within(Proto kind, Stretch message, const std::string& outer) {
  constexpr std::uint32_t node_output = 2;
  constexpr std::uint32_t attribute_name = 1;
  if (kind == Proto::node) return std::string(first_text(message, node_output));
  if (kind != Proto::attribute) return kind == Proto::sparse ? outer : "";
  const std::string_view name = first_text(message, attribute_name);
  return name == "value" ? outer : cat(outer, outer.empty() ? "" : ".", name);
}

Message rewrite_within(Proto kind, Stretch message, const std::string& outer, std::size_t depth,
                       const TensorRewrite& rewrite) {
  if (depth > deepest_message)
    throw Unholdable("its graphs are nested deeper than the limit of ", deepest_message, " messages");
  const TensorPlace place{name_within(kind, message, outer), kind == Proto::graph && depth == 1};
  Message out;
  for_each_field(message, [&](const Field& field) {
    const auto* nesting = std::ranges::find_if(
        nestings, [&](const Nesting& known) { return known.outer == kind && known.tag == field.tag; });
    if (nesting == nestings.end() || !field.is_delimited) {
      out.text += field.whole.read();
    } else if (nesting->inner == Proto::tensor) {
      out.add_message(field.tag, rewrite(field.payload, place));
    } else {
      out.add_message(field.tag,
                      rewrite_within(nesting->inner, field.payload, place.name, depth + 1, rewrite));
    }
  });
  return out;
}

void add_key_and_varint(std::string& out, std::uint32_t tag, protozero::pbf_wire_type type,
                        std::uint64_t number) {
  protozero::add_varint_to_buffer(&out, tag << 3 | static_cast<std::uint32_t>(type));
  protozero::add_varint_to_buffer(&out, number);
}

}  // namespace

void for_each_field(Stretch message, const std::function<void(const Field&)>& visit) {
  ProtoReader reader(message);
  try {
    for (Stretch start = message; reader.next(); start = reader.rest()) {
      Field field{reader.tag(), reader.wire_type() == ProtoReader::Wire::varint,
                  reader.wire_type() == ProtoReader::Wire::length_delimited};
      if (field.is_varint) field.number = ProtoReader(reader).varint();
      field.payload = reader.value();
      field.whole = start.substr(0, start.size() - reader.rest().size());
      visit(field);
    }
  } catch (const protozero::end_of_buffer_exception&) {
    throw Malformed("a field runs past the end of an ONNX message of ", message.size(), " bytes");
  } catch (const protozero::exception& error) {
    throw Malformed("its protobuf encoding is invalid (", error.what(), ")");
  }
}

std::pair<std::string, std::string> read_entry(Stretch message) {
  std::pair<std::string, std::string> entry;
  for_each_field(message, [&](const Field& field) {
    if (field.tag <= 2) (field.tag == 1 ? entry.first : entry.second) = field.payload.read();
  });
  return entry;
}

void Message::add_number(std::uint32_t tag, std::uint64_t number) {
  add_key_and_varint(text, tag, protozero::pbf_wire_type::varint, number);
}

void Message::add_bytes(std::uint32_t tag, std::string_view bytes) {
  add_key_and_varint(text, tag, protozero::pbf_wire_type::length_delimited, bytes.size());
  text += bytes;
}

void Message::add_entry(std::uint32_t tag, std::string_view key, std::string_view value) {
  Message entry;
  entry.add_bytes(1, key);
  entry.add_bytes(2, value);
  add_bytes(tag, entry.text);
}

void Message::add_tensor(std::uint32_t tag, const TensorView& tensor) {
  add_key_and_varint(text, tag, protozero::pbf_wire_type::length_delimited, tensor.nbytes());
  tensors.emplace_back(text.size(), tensor);
  add_saturating(tensor_bytes, tensor.nbytes());
}

void Message::add_message(std::uint32_t tag, Message inner) {
  add_key_and_varint(text, tag, protozero::pbf_wire_type::length_delimited, inner.size());
  for (auto& [position, tensor] : inner.tensors)
    tensors.emplace_back(text.size() + position, std::move(tensor));
  text += inner.text;
  add_saturating(tensor_bytes, inner.tensor_bytes);
}

Message rewrite_tensors(Stretch model, const TensorRewrite& rewrite) {
  return rewrite_within(Proto::model, model, "", 0, rewrite);
}

}  // namespace mstore::onnx
