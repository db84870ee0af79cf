#include <algorithm>
#include <set>

#include "formats/gguf/blocks.hpp"
#include "formats/gguf/gguf.hpp"
#include "formats/gguf/metadata.hpp"
#include "formats/gguf/tensor_types.hpp"
#include "formats/io/opaque.hpp"
#include "mstore/limits.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore::gguf {
namespace {

struct TensorRecord {
  std::string name;
  /// Slowest first, which is the reverse of the file's order.
  Dims shape;
  std::uint32_t code = 0;
  /// Null if it is unknown.
  const TensorType* type = nullptr;
  std::uint64_t offset = 0;
};

TensorRecord read_tensor_record(ByteCursor& cursor) {
  TensorRecord record{std::string(cursor.counted<std::uint64_t>())};
  const auto rank = cursor.number<std::uint32_t>();
  if (rank > limits::rank) throw Malformed("the tensor ", quote(record.name), " has ", rank, " dimensions");
  for (std::uint32_t i = 0; i < rank; ++i) record.shape.push_back(cursor.number<std::int64_t>());
  std::ranges::reverse(record.shape);
  record.code = cursor.number<std::uint32_t>();
  const auto* type = std::ranges::find(tensor_types, record.code, &TensorType::code);
  if (type != tensor_types.end()) record.type = type;
  record.offset = cursor.number<std::uint64_t>();
  return record;
}

/// Empty if the order of its bytes cannot be changed.
std::optional<Value> tensor_at(const InputFile& input, std::uint64_t offset, const TensorRecord& record,
                               bool big_endian) {
  const TensorType& type = *record.type;
  const DType dtype = type.dtype.value_or(DType::uint8);
  Dims shape = record.shape;
  bool sound = checked_nbytes(dtype, shape).has_value();
  if (!type.dtype) {
    sound = sound && !shape.empty() && shape.back() % type.block_elements == 0;
    if (sound) shape.back() = shape.back() / type.block_elements * type.block_bytes;
  }
  const std::optional<std::uint64_t> nbytes = checked_nbytes(dtype, shape);
  if (!sound || !nbytes)
    throw Malformed("the ", type.name, " tensor ", quote(record.name), " has the shape ",
                    shape_text(record.shape));
  // Writers do not pad a file for an empty tensor at its end.
  const Stretch bytes = input.slice(*nbytes == 0 ? 0 : offset, *nbytes, "the tensor " + quote(record.name));
  const TensorView stored(input.buffer(bytes), 0, dtype, shape);
  if (type.dtype)
    return Value(big_endian && *nbytes > 0 ? converted_input(stored, {.swap_bytes = true}) : stored);
  std::optional<TensorView> tensor = big_endian ? swapped_blocks(stored, type) : stored;
  if (!tensor) return {};
  return Composite{
      std::string(quantized_kind),
      {{"blocks", std::move(*tensor)}},
      {{"type", std::string(type.name)}, {"shape", List{{record.shape.begin(), record.shape.end()}}}}};
}

std::string why_opaque(const TensorRecord& record) {
  if (record.type == nullptr)
    return cat("the tensor ", quote(record.name), " has the ggml type ", record.code,
               ", which mstore does not know");
  return cat("the tensor ", quote(record.name), " is big-endian ", record.type->name,
             ", which has no agreed layout");
}

struct Part {
  TypedMetadata metadata;
  Dict tensors;
  /// Those kept as bytes, and why the first was.
  std::vector<std::string> opaque;
  std::string cause;

  std::int64_t number(const char* key, std::int64_t otherwise) const {
    const Value* value = metadata.values.find(key);
    if (value == nullptr) return otherwise;
    if (value->get_if<std::int64_t>() == nullptr) throw Malformed("its ", key, " is not an integer");
    return value->as<std::int64_t>();
  }
};

Part read_part(const InputFile& input) {
  ByteCursor cursor(input.bytes(), "its header");
  if (cursor.take(magic.size()) != magic) throw Malformed("it lacks GGUF's magic");
  const bool big_endian = cursor.rest().starts_with(std::string_view("\0\0", 2));
  if (big_endian) cursor.set_big_endian();
  const auto version = cursor.number<std::uint32_t>();
  if (version != 2 && version != 3)
    throw Unholdable("it has GGUF version ", version, ", and mstore reads 2 and 3");
  const auto count = cursor.number<std::uint64_t>();
  if (count > limits::tensors) throw Unholdable("it passes the limit of ", limits::tensors, " tensors");
  Part part{read_metadata(cursor, cursor.number<std::uint64_t>())};
  const std::optional<std::uint32_t> alignment = alignment_in(part.metadata.values);
  if (!alignment) throw Malformed("its ", alignment_key, " is not a power of two");

  std::vector<TensorRecord> records;
  while (records.size() < count) records.push_back(read_tensor_record(cursor));
  const auto place_of = [&](const TensorRecord& record) {
    if (record.offset % *alignment != 0)
      throw Malformed("the tensor ", quote(record.name), " is not aligned");
    std::uint64_t offset = round_up(cursor.position(), *alignment);
    add_saturating(offset, record.offset);
    return offset;
  };
  std::set<std::uint64_t> starts;
  for (const TensorRecord& record : records) starts.insert(place_of(record));
  for (const TensorRecord& record : records) {
    const std::uint64_t offset = place_of(record);
    std::optional<Value> tensor =
        record.type != nullptr ? tensor_at(input, offset, record, big_endian) : std::nullopt;
    if (!tensor) {
      // Its size is not known, but it ends by the next one's start.
      const auto next = starts.upper_bound(offset);
      const std::uint64_t end = next != starts.end() ? *next : std::max(offset, input.bytes().size());
      tensor = opaque_tensor(
          opaque_kind, input.buffer(input.slice(offset, end - offset, "the tensor " + quote(record.name))),
          record.code, record.shape);
      if (big_endian) tensor->as<Composite>().attrs.append("big_endian", true);
      if (part.opaque.empty()) part.cause = why_opaque(record);
      part.opaque.push_back(record.name);
    }
    part.tensors.append(record.name, std::move(*tensor));
  }
  return part;
}

/// `index` counts from zero.
std::string part_suffix(std::int64_t index, std::int64_t count) {
  return cat("-", cat(100001 + index).substr(1), "-of-", cat(100000 + count).substr(1), ".gguf");
}

Part join_parts(const InputFile& given, const Part& given_part, Inputs& inputs) {
  const std::int64_t count = given_part.number("split.count", 1);
  const std::int64_t index = given_part.number("split.no", 0);
  if (count > UINT16_MAX || index < 0 || index >= count)
    throw Malformed("it is split.no ", index, " of ", count);
  const std::string suffix = part_suffix(index, count);
  if (!given.path().ends_with(suffix))
    given.fail(cat("it is one part of a split model, whose others are found by name; make its name end in ",
                   suffix));

  Part whole;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::string path =
        given.path().substr(0, given.path().size() - suffix.size()) + part_suffix(i, count);
    if (!os::status(path))
      given.fail(cat("its part ", quote(path), " is missing; download it into the same folder"));
    Part part = i == index ? given_part : naming_file(path, [&] { return read_part(inputs.open(path)); });
    if (part.number("split.no", 0) != i || part.number("split.count", 1) != count)
      given.fail(cat(quote(path), " is not part ", i + 1, " of ", count, "; download it again"));
    if (i == 0) whole.metadata = std::move(part.metadata);
    if (whole.opaque.empty()) whole.cause = part.cause;
    std::ranges::move(part.opaque, std::back_inserter(whole.opaque));
    std::ranges::move(part.tensors.members, std::back_inserter(whole.tensors.members));
  }
  const auto found = std::ssize(whole.tensors.members);
  if (const std::int64_t expected = whole.number("split.tensors.count", found); expected != found)
    throw Malformed("its parts hold ", found, " tensors, and should hold ", expected);
  return whole;
}

}  // namespace

bool recognise(Stretch bytes) {
  return bytes.starts_with(magic);
}

Contents read(const InputFile& input, Inputs& inputs) {
  Part model = read_part(input);
  if (model.number("split.count", 1) > 1) model = join_parts(input, model, inputs);
  report_opaque(input.path(), model.cause, model.opaque, model.tensors.members.size());
  auto& [values, types] = model.metadata;
  for (Dict* dict : {&values, &types})
    std::erase_if(dict->members, [](const Member& member) { return is_split_key(key_text(member.key)); });
  std::erase_if(types.members,
                [](const Member& member) { return member.value == Value(std::string("string")); });
  if (!types.members.empty()) values.append(std::string(types_key), std::move(types));
  return {"gguf", std::move(model.tensors), {std::move(values), {}}};
}

}  // namespace mstore::gguf
