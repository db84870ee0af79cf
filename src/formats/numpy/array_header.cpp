#include "formats/numpy/array_header.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "formats/io/byte_cursor.hpp"
#include "formats/io/input.hpp"
#include "tensor/layout.hpp"

namespace mstore::npy {
namespace {

constexpr std::uint64_t largest_header = 1 << 20;
/// MXNet's first spelling, which NumPy reads as a record of one field.
constexpr std::string_view bfloat16_record = "[('bfloat16','<u2')]";

struct TypeCode {
  std::string_view code;
  DType dtype;
};

constexpr auto type_codes = std::to_array<TypeCode>({
    {"b1", DType::boolean},
    {"u1", DType::uint8},
    {"i1", DType::int8},
    {"u2", DType::uint16},
    {"i2", DType::int16},
    {"u4", DType::uint32},
    {"i4", DType::int32},
    {"u8", DType::uint64},
    {"i8", DType::int64},
    {"f2", DType::float16},
    {"f4", DType::float32},
    {"f8", DType::float64},
    {"c8", DType::complex64},
    {"c16", DType::complex128},
    // MXNet's second spelling.
    {"b2", DType::bfloat16},
});

const TypeCode* type_code_of(std::string_view descr) {
  // Only ml_dtypes' bfloat16 gives opaque bytes an order.
  const bool is_bfloat16 = descr == bfloat16_record || descr == "<V2";
  const std::string_view code = is_bfloat16 ? "b2" : descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* found = std::ranges::find(type_codes, code, &TypeCode::code);
  return found != type_codes.end() ? found : nullptr;
}

/// A Python literal in UTF-8, with no blanks between its tokens, and its strings in single quotes.
std::string normalised(std::string_view literal, bool is_latin1) {
  std::string text;
  char quote_mark = 0;
  for (std::size_t i = 0; i < literal.size(); ++i) {
    const auto c = static_cast<unsigned char>(literal[i]);
    if (quote_mark == 0 ? c == '\'' || c == '"' : literal[i] == quote_mark) {
      quote_mark = quote_mark == 0 ? literal[i] : '\0';
      text += '\'';
    } else if (quote_mark != 0 && (c == '\'' || literal.substr(i).starts_with("\\'"))) {
      // So that every quote that is left opens or closes a string.
      i += c == '\\' ? 1 : 0;
      text += "\\x27";
    } else if (quote_mark != 0 && literal.substr(i).starts_with("\\\\")) {
      text += literal.substr(i++, 2);
    } else if (c >= 0x80 && is_latin1) {
      append_utf8(text, c);
    } else if (quote_mark != 0 || c > ' ') {
      text += literal[i];
    }
  }
  return text;
}

}  // namespace

std::vector<std::string_view> items_within(std::string_view literal, std::string_view brackets) {
  if (literal.size() < 2 || literal.front() != brackets[0] || literal.back() != brackets[1])
    throw Malformed("an array's header has ", quote(literal), " in place of ", brackets);
  std::vector<std::string_view> items;
  std::size_t start = 1;
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 1; i < literal.size(); ++i) {
    const char c = literal[i];
    quoted ^= c == '\'';
    if (!quoted) depth += c == '(' || c == '[' ? 1 : c == ')' || c == ']' ? -1 : 0;
    if (i + 1 == literal.size() ? i > start : c == ',' && depth == 0 && !quoted) {
      items.push_back(literal.substr(start, i - start));
      start = i + 1;
    }
  }
  return items;
}

Dims parse_shape(std::string_view tuple) {
  Dims shape;
  for (std::string_view item : items_within(tuple, "()")) {
    // Python 2 wrote long integers so.
    if (item.ends_with('L')) item.remove_suffix(1);
    const auto [end, error] = std::from_chars(item.data(), item.data() + item.size(), shape.emplace_back());
    if (error != std::errc() || end != item.data() + item.size())
      throw Malformed("an array has the shape ", quote(tuple));
  }
  return shape;
}

void ArrayHeader::set_type(std::string_view descr) {
  const TypeCode* found = type_code_of(descr);
  if (found == nullptr) {
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    const std::string_view kind = descr.starts_with('[')          ? "record (structured)"
                                  : code.starts_with('O')         ? "pickled object"
                                  : code.find_first_of("SU") == 0 ? "string"
                                  : code.starts_with('V')         ? "opaque"
                                                                  : "NumPy";
    throw Unholdable("an array has the ", kind, " dtype ", quote(descr),
                     ", which mstore does not hold; save it as plain arrays of numbers");
  }
  dtype = found->dtype;
  big_endian = descr.starts_with('>') && info(dtype).size() > 1;
}

void ArrayHeader::check_size(std::uint64_t available) const {
  const std::optional<std::uint64_t> nbytes = checked_nbytes(dtype, shape);
  if (!nbytes) throw Malformed("an array has a negative shape, or one past the limits");
  if (*nbytes != available) {
    throw Malformed("an array has ", available, " bytes, and ", info(dtype).name, shape_text(shape),
                    " takes ", *nbytes);
  }
}

TensorView ArrayHeader::view(const Buffer& buffer, std::uint64_t offset) const {
  check_size(buffer.size - offset);
  Dims strides = contiguous_strides(fortran_order ? Dims(shape.rbegin(), shape.rend()) : shape);
  if (fortran_order) std::ranges::reverse(strides);
  const TensorView stored(buffer, offset, dtype, shape, strides);
  return big_endian && stored.size() > 0 ? converted_input(stored, {.swap_bytes = true}) : stored;
}

std::uint64_t data_offset(std::string_view preamble) {
  ByteCursor cursor(preamble, "an array's header");
  if (cursor.take(magic.size()) != magic) throw Malformed("an array lacks NumPy's magic");
  const auto major = cursor.number<std::uint8_t>();
  cursor.take(1);
  if (major < 1 || major > 3) throw Unholdable("it has .npy version ", major, ", and mstore reads 1 to 3");
  const std::uint64_t length = major == 1 ? cursor.number<std::uint16_t>() : cursor.number<std::uint32_t>();
  if (length > largest_header)
    throw Unholdable("an array's header passes the limit of ", largest_header, " bytes");
  return cursor.position() + length;
}

HeaderFields parse_fields(std::string_view start) {
  const std::string_view whole = ByteCursor(start, "an array's header").take(data_offset(start));
  const char major = whole[magic.size()];
  const std::string text = normalised(whole.substr(major == 1 ? 10 : preamble_size), major < 3);
  if (!is_utf8(text)) throw Malformed("an array has the header ", quote(text));

  const std::vector<std::string_view> items = items_within(text, "{}");
  const auto value_of = [&](std::string_view key) {
    const std::string label = cat("'", key, "':");
    const auto found =
        std::ranges::find_if(items, [&](std::string_view item) { return item.starts_with(label); });
    if (found == items.end() || items.size() != 3) throw Malformed("an array has the header ", quote(text));
    return found->substr(label.size());
  };
  const std::string_view order = value_of("fortran_order");
  if (order != "True" && order != "False") throw Malformed("an array has the fortran_order ", quote(order));
  return {std::string(value_of("descr")), order == "True", parse_shape(value_of("shape"))};
}

std::optional<ArrayHeader> numeric_header(const HeaderFields& fields) {
  const std::string descr =
      fields.descr.starts_with('\'') ? fields.descr.substr(1, fields.descr.size() - 2) : fields.descr;
  if (type_code_of(descr) == nullptr) return {};
  ArrayHeader header{.fortran_order = fields.fortran_order, .shape = fields.shape};
  header.set_type(descr);
  return header;
}

std::string header_text(const HeaderFields& fields) {
  std::string text = cat("{'descr': ", fields.descr,
                         ", 'fortran_order': ", fields.fortran_order ? "True" : "False", ", 'shape': (");
  for (const std::int64_t length : fields.shape) text += cat(length, ", ");
  text += ")}";
  // Version 3 is for long headers and those in UTF-8.
  const bool is_plain =
      text.size() < UINT16_MAX - 64 && std::ranges::none_of(text, [](unsigned char c) { return c >= 0x80; });
  const std::size_t start = is_plain ? 10 : preamble_size;
  text.resize(round_up(start + text.size() + 1, 64) - start, ' ');
  text.back() = '\n';
  std::string header = cat(magic, std::string_view(is_plain ? "\1\0" : "\3\0", 2));
  append_number(header, static_cast<std::uint32_t>(text.size()));
  header.resize(start);
  return header + text;
}

std::optional<std::string> header_for(const TensorView& tensor) {
  const auto* found = std::ranges::find(type_codes, tensor.dtype(), &TypeCode::dtype);
  if (found == type_codes.end()) return {};
  return header_text({tensor.dtype() == DType::bfloat16
                          ? std::string(bfloat16_record)
                          : cat(info(tensor.dtype()).size() == 1 ? "'|" : "'<", found->code, "'"),
                      false, tensor.shape()});
}

}  // namespace mstore::npy
