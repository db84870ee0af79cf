#include "formats/gguf/metadata.hpp"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <unordered_set>

#include "mstore/record.hpp"
#include "tensor/numbers.hpp"
#include "tree/names.hpp"

namespace mstore::gguf {
namespace {

constexpr std::uint64_t most_metadata_values = 1 << 22;
constexpr std::size_t deepest_array = 16;
constexpr std::uint32_t string_code = 8;
constexpr std::uint32_t array_code = 9;

/// By code. Numbers are named as dtypes are.
constexpr std::array<std::string_view, 13> value_types = {"uint8",  "int8",    "uint16", "int16",  "uint32",
                                                          "int32",  "float32", "bool",   "string", "array",
                                                          "uint64", "int64",   "float64"};

class ValueReader {
 public:
  explicit ValueReader(ByteCursor& cursor) : cursor_(cursor) {}

  std::uint32_t read_code() {
    const auto code = cursor_.number<std::uint32_t>();
    if (code >= value_types.size()) throw Malformed("its metadata has the unknown type ", code);
    return code;
  }

  /// Gives the value, and sets `type`.
  Value read(std::uint32_t code, Value& type, std::size_t depth) {
    if (++count_ > most_metadata_values)
      throw Unholdable("its metadata passes the limit of ", most_metadata_values, " values");
    if (code == array_code) return read_array(type, depth);
    type = std::string(value_types[code]);
    if (code == string_code) {
      std::string text(cursor_.counted<std::uint64_t>());
      return is_utf8(text) ? Value(std::move(text)) : Value(Bytes(std::move(text)));
    }
    Scalar scalar{dtype_named(value_types[code]).value_or(DType::uint8)};
    cursor_.take_number(std::span(scalar.bytes).first(info(scalar.dtype).size()));
    return plain_number(scalar);
  }

 private:
  List read_array(Value& type, std::size_t depth) {
    if (depth >= deepest_array)
      throw Unholdable("its metadata passes the limit of ", deepest_array, " nested arrays");
    const std::uint32_t code = read_code();
    List items;
    List types;
    Value item_type;
    for (auto left = cursor_.number<std::uint64_t>(); left > 0; --left) {
      items.items.push_back(read(code, item_type, depth + 1));
      if (code == array_code) types.items.push_back(item_type);
    }
    type = code == array_code ? Value(std::move(types)) : Value(cat(value_types[code], "[]"));
    return items;
  }

  ByteCursor& cursor_;
  std::uint64_t count_ = 0;
};

std::optional<std::uint32_t> code_named(std::string_view name) {
  const auto* found = std::ranges::find(value_types, name);
  if (found == value_types.end() || name == "array") return {};
  return static_cast<std::uint32_t>(found - value_types.begin());
}

bool append_integer(std::string& out, const Value& value, const DTypeInfo& type) {
  const bool is_signed = type.kind == DTypeKind::signed_integer;
  if (const auto* big = value.get_if<BigInt>()) {
    if (type.dtype != DType::uint64 || big->bytes.size() != 9 || big->bytes.back() != 0) return false;
    out += big->bytes.substr(0, 8);
    return true;
  }
  const auto* number = value.get_if<std::int64_t>();
  if (number == nullptr) return false;
  const std::int64_t beyond = *number >> std::min(type.bits - (is_signed ? 1 : 0), 63U);
  if (beyond != 0 && !(is_signed && beyond == -1)) return false;
  out.append(reinterpret_cast<const char*>(number), type.size());
  return true;
}

/// Unless `may_round`, a float must come back the same.
bool append_scalar(std::string& out, const Value& value, std::uint32_t code, bool may_round) {
  if (const auto* scalar = value.get_if<Scalar>())
    return append_scalar(out, plain_number(*scalar), code, may_round);
  if (code == string_code) {
    const auto* text = value.get_if<std::string>();
    if (text == nullptr && value.get_if<Bytes>() == nullptr) return false;
    append_string(out, text != nullptr ? std::string_view(*text) : value.as<Bytes>().view());
    return true;
  }
  const DTypeInfo& type = info(dtype_named(value_types[code]).value_or(DType::uint8));
  if (type.kind == DTypeKind::boolean) {
    if (value.get_if<bool>() != nullptr) out += value.as<bool>() ? '\1' : '\0';
    return value.get_if<bool>() != nullptr;
  }
  if (type.kind != DTypeKind::floating) return append_integer(out, value, type);
  const auto* whole = value.get_if<std::int64_t>();
  if (value.get_if<double>() == nullptr && (whole == nullptr || !may_round)) return false;
  const double number = whole != nullptr ? static_cast<double>(*whole) : value.as<double>();
  if (type.dtype == DType::float64) {
    append_number(out, number);
    return true;
  }
  if (std::isfinite(number) &&
      (std::abs(number) > FLT_MAX || (!may_round && static_cast<float>(number) != number)))
    return false;
  append_number(out, static_cast<float>(number));
  return true;
}

/// The items' common type code and their bytes. `preferred` may be empty.
std::optional<std::pair<std::uint32_t, std::string>> encode_scalars(std::span<const Value> items,
                                                                    std::string_view preferred,
                                                                    bool in_array) {
  const Scalar* first = items.empty() ? nullptr : items[0].get_if<Scalar>();
  // In llama.cpp's own keys, counts are uint32 and arrays of integers are int32.
  const std::array<std::string_view, 10> candidates = {first != nullptr ? info(first->dtype).name : "",
                                                       preferred,
                                                       "string",
                                                       "bool",
                                                       in_array ? "int32" : "uint32",
                                                       "int32",
                                                       "int64",
                                                       "uint64",
                                                       "float32",
                                                       "float64"};
  for (const std::string_view name : candidates) {
    const std::optional<std::uint32_t> code = code_named(name);
    std::string bytes;
    const bool may_round = name == preferred;
    if (code && std::ranges::all_of(
                    items, [&](const Value& item) { return append_scalar(bytes, item, *code, may_round); }))
      return std::pair(*code, std::move(bytes));
  }
  return {};
}

}  // namespace

bool is_split_key(std::string_view key) {
  return key == "split.no" || key == "split.count" || key == "split.tensors.count";
}

TypedMetadata read_metadata(ByteCursor& cursor, std::uint64_t count) {
  TypedMetadata metadata;
  ValueReader reader(cursor);
  std::unordered_set<std::string_view> keys = {types_key};
  for (; count > 0; --count) {
    const std::string_view key = cursor.counted<std::uint64_t>();
    if (!keys.insert(key).second) throw Malformed("its metadata has the key ", quote(key), " twice");
    Value type;
    metadata.values.append(std::string(key), reader.read(reader.read_code(), type, 0));
    metadata.types.append(std::string(key), std::move(type));
  }
  return metadata;
}

std::optional<std::string> encode_value(const Value& value, const Value* recorded) {
  if (std::optional<Record> size = as_record(value); size && size->type == "torch.Size")
    return encode_value(List{std::move(size->items)}, recorded);
  const std::string* name = recorded != nullptr ? recorded->get_if<std::string>() : nullptr;
  const std::string preferred = name != nullptr ? name->substr(0, name->find('[')) : "";
  const std::vector<Value>* items = items_of(value);
  std::string out;
  if (items == nullptr) {
    const auto encoded = encode_scalars({&value, 1}, preferred, false);
    if (!encoded) return {};
    append_number(out, encoded->first);
    return out + encoded->second;
  }
  append_number(out, array_code);
  const std::vector<Value>* types = recorded != nullptr ? items_of(*recorded) : nullptr;
  if (items->empty() ? types == nullptr : items_of(items->front()) == nullptr) {
    const auto encoded = encode_scalars(*items, preferred, true);
    if (!encoded) return {};
    append_number(out, encoded->first);
    append_number<std::uint64_t>(out, items->size());
    return out + encoded->second;
  }
  append_number(out, array_code);
  append_number<std::uint64_t>(out, items->size());
  for (std::size_t i = 0; i < items->size(); ++i) {
    const auto inner =
        encode_value((*items)[i], types != nullptr && i < types->size() ? &(*types)[i] : nullptr);
    if (!inner || items_of((*items)[i]) == nullptr) return {};
    out.append(*inner, sizeof array_code);
  }
  return out;
}

void append_string(std::string& out, std::string_view text) {
  append_number<std::uint64_t>(out, text.size());
  out += text;
}

std::optional<std::uint32_t> alignment_in(const Dict& metadata) {
  const Value* given = metadata.find(std::string(alignment_key));
  if (given == nullptr) return 32;
  const Value plain = given->get_if<Scalar>() != nullptr ? plain_number(given->as<Scalar>()) : *given;
  const auto* number = plain.get_if<std::int64_t>();
  if (number == nullptr || *number < 1 || *number > 1 << 30) return {};
  const auto alignment = static_cast<std::uint32_t>(*number);
  return std::has_single_bit(alignment) ? std::optional(alignment) : std::nullopt;
}

}  // namespace mstore::gguf
