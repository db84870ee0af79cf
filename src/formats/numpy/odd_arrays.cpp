#include "formats/numpy/odd_arrays.hpp"

#include <flatbuffers/util.h>

#include <algorithm>
#include <charconv>

#include "formats/io/byte_cursor.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore::npy {
namespace {

constexpr std::uint64_t most_listed_values = 1 << 20;
constexpr std::uint64_t most_listed_bytes = 64 << 20;
constexpr std::size_t deepest_record = 32;

std::uint64_t times(std::uint64_t size, Dims shape) {
  shape.push_back(static_cast<std::int64_t>(std::min<std::uint64_t>(size, INT64_MAX)));
  const std::optional<std::uint64_t> product = checked_nbytes(DType::uint8, shape);
  if (!product) throw Malformed("an array has a negative shape, or one past the limits");
  return *product;
}

/// Such as 'U' for "'<U5'"; 0 for a record.
char kind_of(std::string_view descr) {
  const std::size_t at = descr.find_first_not_of("<>|=", 1);
  return descr.starts_with('[') || at == std::string_view::npos ? '\0' : descr[at];
}

std::uint64_t element_size(std::string_view descr, std::size_t depth) {
  if (depth > deepest_record) throw Unholdable("its records pass the limit of ", deepest_record, " levels");
  std::uint64_t size = 0;
  if (descr.starts_with('[')) {
    for (const std::string_view field : items_within(descr, "[]")) {
      const std::vector<std::string_view> parts = items_within(field, "()");
      if (parts.size() != 2 && parts.size() != 3) throw Malformed("an array has the field ", quote(field));
      add_saturating(
          size, times(element_size(parts[1], depth + 1), parts.size() == 3 ? parse_shape(parts[2]) : Dims()));
    }
    return size;
  }
  const char kind = kind_of(descr);
  if (kind == 'O')
    throw Unholdable("an array has pickled objects, which mstore never runs; save it as plain arrays");
  // Only a unit of time may follow the size, and NumPy would read anything else as more fields.
  const char* end = descr.data() + descr.size();
  const auto [rest, error] =
      std::from_chars(descr.data() + std::min(descr.find(kind) + 1, descr.size()), end, size);
  if (!descr.starts_with('\'') || std::string_view("biufcmMSUVW").find(kind) == std::string_view::npos ||
      error != std::errc() || !matches_any({"'", "\\[*]'"}, std::string(rest, end)) ||
      descr.find(',') != std::string_view::npos)
    throw Unholdable("an array has the unknown dtype ", quote(descr), "; save it as plain arrays");
  return times(size, {kind == 'U' ? 4 : 1});
}

std::optional<Value> decode_string(std::string_view descr, std::string_view element) {
  if (kind_of(descr) == 'S')
    return Value(Bytes(std::string(element.substr(0, element.find_last_not_of('\0') + 1))));
  std::string text;
  for (std::size_t at = 0; at < element.size(); at += 4) {
    const auto stored = load_unaligned<std::uint32_t>(element.data() + at);
    const std::uint32_t code = descr[1] == '>' ? __builtin_bswap32(stored) : stored;
    if (code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return {};
    append_utf8(text, code);
  }
  text.resize(text.find_last_not_of('\0') + 1);
  return Value(std::move(text));
}

std::optional<Value> decode_rows(std::string_view descr, DimsView shape, std::string_view elements) {
  if (shape.empty()) return decode_string(descr, elements);
  const std::size_t step = elements.size() / static_cast<std::size_t>(shape[0]);
  List rows;
  for (std::int64_t i = 0; i < shape[0]; ++i) {
    std::optional<Value> row =
        decode_rows(descr, shape.subspan(1), elements.substr(static_cast<std::size_t>(i) * step, step));
    if (!row) return {};
    rows.items.push_back(std::move(*row));
  }
  return Value(std::move(rows));
}

/// Little-endian. A model's strings are valid UTF-8.
std::string utf32_of(const std::string& text) {
  std::string out;
  for (const char* at = text.c_str(); at < text.c_str() + text.size();)
    append_number(out, flatbuffers::FromUTF8(&at));
  return out;
}

bool gather_strings(const Value& value, DimsView shape, char kind, std::vector<std::string>& out) {
  if (shape.empty()) {
    if (kind == 'S' && value.get_if<Bytes>() != nullptr)
      out.emplace_back(value.as<Bytes>().view());
    else if (kind == 'U' && value.get_if<std::string>() != nullptr)
      out.push_back(utf32_of(value.as<std::string>()));
    else
      return false;
    return true;
  }
  const std::vector<Value>* items = items_of(value);
  return items != nullptr && std::ssize(*items) == shape[0] &&
         std::ranges::all_of(
             *items, [&](const Value& item) { return gather_strings(item, shape.subspan(1), kind, out); });
}

}  // namespace

std::uint64_t odd_array_size(const HeaderFields& fields) {
  return times(element_size(fields.descr, 0), fields.shape);
}

bool fits_lists(const HeaderFields& fields) {
  const char kind = kind_of(fields.descr);
  if ((kind != 'U' && kind != 'S') || (fields.fortran_order && fields.shape.size() > 1)) return false;
  const std::uint64_t size = odd_array_size(fields);
  return size > 0 && size <= most_listed_bytes &&
         times(std::max<std::size_t>(fields.shape.size(), 1), fields.shape) <= most_listed_values;
}

std::optional<Value> decode_strings(const HeaderFields& fields, std::string_view elements) {
  return decode_rows(fields.descr, fields.shape, elements);
}

Composite opaque_array(const HeaderFields& fields, TensorView bytes) {
  return {std::string(opaque_kind),
          {{"bytes", std::move(bytes)}},
          {{"descr", fields.descr},
           {"fortran_order", fields.fortran_order},
           {"shape", List{{fields.shape.begin(), fields.shape.end()}}}}};
}

std::optional<EncodedArray> encode_strings(const Value& value, std::string_view descr) try {
  const char kind = kind_of(descr);
  Dims shape;
  for (const auto* items = items_of(value); items != nullptr;
       items = items->empty() ? nullptr : items_of(items->front()))
    shape.push_back(std::ssize(*items));
  std::vector<std::string> strings;
  if ((kind != 'U' && kind != 'S') || !gather_strings(value, shape, kind, strings)) return {};
  std::uint64_t size =
      std::min(element_size(descr, 0), most_listed_bytes / std::max<std::size_t>(strings.size(), 1) / 4 * 4);
  for (const std::string& text : strings) size = std::max<std::uint64_t>(size, text.size());
  std::string bytes;
  for (const std::string& text : strings) bytes.append(text).append(size - text.size(), '\0');
  const Dims length = {std::ssize(bytes)};
  return EncodedArray{
      {kind == 'U' ? cat("'<U", size / 4, "'") : cat("'|S", size, "'"), false, std::move(shape)},
      TensorView(buffer_holding(std::move(bytes)), 0, DType::uint8, length)};
} catch (const std::runtime_error&) {
  return {};
}

std::optional<EncodedArray> encode_opaque(const Composite& composite) try {
  const Value attrs = composite.attrs;
  EncodedArray array{{attrs["descr"].as<std::string>(), attrs["fortran_order"].as<bool>(), {}},
                     Value(composite.parts)["bytes"].as<TensorView>()};
  for (const Value& length : attrs["shape"].as<List>().items)
    array.fields.shape.push_back(length.as<std::int64_t>());
  // Read back, so that nothing in `descr` can change the rest of the header.
  const HeaderFields written = parse_fields(header_text(array.fields));
  if (written.descr != array.fields.descr || odd_array_size(written) != array.bytes.nbytes()) return {};
  return array;
} catch (const std::runtime_error&) {
  return {};
}

}  // namespace mstore::npy
