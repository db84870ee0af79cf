#include "formats/bigdl/messages.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "formats/io/proto_reader.hpp"
#include "mstore/limits.hpp"

namespace mstore::bigdl {
namespace {

using Message = ProtoReader;
using Wire = ProtoReader::Wire;

enum TypeCode : std::uint8_t { int32, int64, float32, float64, text, boolean, char16, int16, byte_string };

template <typename Float>
std::string float_text(Float value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

/// A repeated field's bytes: in the file if they came in one piece, else joined.
class Joined {
 public:
  void add(Stretch piece) {
    if (first_.empty() && copy_.empty()) {
      first_ = piece;
    } else {
      std::string scratch;
      append(piece.read_once(scratch));
    }
  }
  template <typename T>
  void add_number(T number) {
    append({reinterpret_cast<const char*>(&number), sizeof number});
  }
  bool empty() const { return first_.empty() && copy_.empty(); }

  std::string_view read() const { return first_.empty() ? copy_ : first_.read(); }

  Buffer take(const InputFile& input) {
    if (!first_.empty()) return input.buffer(first_);
    const auto owner = std::make_shared<std::string>(std::move(copy_));
    return {owner, reinterpret_cast<std::byte*>(owner->data()), owner->size()};
  }

 private:
  void append(std::string_view piece) {
    if (!first_.empty()) copy_ = std::exchange(first_, {}).copy();
    copy_ += piece;
  }

  Stretch first_;
  std::string copy_;
};

class Parser {
 public:
  Parser(const InputFile& input, Storages& storages) : input_(input), storages_(storages) {}

  Layer layer(Message message, std::size_t depth) {
    count(depth);
    Layer result;
    std::string postfix;
    std::vector<Tensor> named;
    std::vector<Tensor> positional;
    std::map<std::uint32_t, std::size_t> seen;
    bool has_parameters = false;
    while (message.next()) {
      const std::uint32_t field = message.tag();
      switch (field) {
        case 1: result.name = bytes(message); break;
        case 2: result.children.push_back(layer(nested(message), depth + 1)); break;
        case 3: add_tensor(nested(message), "weight", named); break;
        case 4: add_tensor(nested(message), "bias", named); break;
        case 5:
          result.predecessors.emplace_back(bytes(message));
          count(depth);
          break;
        case 7: result.type = bytes(message); break;
        case 8: map_entry(nested(message), "", result, depth); break;
        case 9: result.version = bytes(message); break;
        case 11: postfix = bytes(message); break;
        case 15: has_parameters = number(message) != 0; break;
        case 16: add_tensor(nested(message), cat("parameters/", seen[field]++), positional); break;
        case 18: result.settings["inputDimMasks"] = {cat(number(message))}; break;
        case 20: result.settings["outputDimMasks"] = {cat(number(message))}; break;
        case 22: result.settings["weightDimMasks"] = {cat(number(message))}; break;
        case 19: attribute(nested(message), cat("inputScales/", seen[field]++), result, depth); break;
        case 21: attribute(nested(message), cat("outputScales/", seen[field]++), result, depth); break;
        case 23: attribute(nested(message), cat("weightScales/", seen[field]++), result, depth); break;
        default: message.skip();
      }
    }
    if (result.type.empty()) fail("a layer has no class");
    if (result.name.empty()) result.name = cat(result.class_name(), postfix);
    // A container repeats its children's tensors in these fields.
    const std::vector<Tensor>& own = has_parameters ? positional : named;
    if (result.children.empty()) result.tensors.insert(result.tensors.begin(), own.begin(), own.end());
    return result;
  }

  [[noreturn]] void fail(const std::string& cause) const {
    input_.fail(cat(cause, "; it is a BigDL model that is cut short or damaged, so copy or save it again"));
  }

 private:
  void count(std::size_t depth, std::size_t name_bytes = 0) {
    const auto refuse = [&](const std::string& limit) {
      throw UnsupportedError(cat(quote(input_.path()), " passes the limit of ", limit));
    };
    if (depth > deepest_nesting) refuse(cat(deepest_nesting, " levels of layers and attributes"));
    if (++items_ > most_items) refuse(cat(most_items, " layers, attributes and tensors"));
    if ((name_bytes_ += name_bytes) > limits::text_bytes / 4)
      refuse(cat(limits::text_bytes / 4, " bytes of names"));
  }

  // protozero checks wire types only with assertions.
  Message& expect(Message& message, Wire wire) const {
    if (message.wire_type() != wire) fail(cat("field ", message.tag(), " of a message has the wrong type"));
    return message;
  }
  Stretch unread(Message& message) const { return expect(message, Wire::length_delimited).value(); }
  std::string_view bytes(Message& message) const { return unread(message).read(); }
  Message nested(Message& message) const { return Message(unread(message)); }
  std::int64_t number(Message& message) const {
    return static_cast<std::int64_t>(expect(message, Wire::varint).varint());
  }
  std::int32_t number32(Message& message) const { return static_cast<std::int32_t>(number(message)); }

  /// A repeated field may be packed or not.
  template <typename Add>
  void numbers(Message& message, Add&& add) const {
    if (message.wire_type() == Wire::varint) return add(number(message));
    for_each_varint(unread(message), [&](std::uint64_t value) { add(static_cast<std::int64_t>(value)); });
  }

  template <typename Float>
  void floats(Message& message, Joined& out) const {
    if (message.wire_type() == Wire::length_delimited) {
      const Stretch piece = message.value();
      if (piece.size() % sizeof(Float) != 0) fail("an array of floats ends within a number");
      out.add(piece);
    } else {
      using Bits = std::conditional_t<sizeof(Float) == 4, std::uint32_t, std::uint64_t>;
      const Stretch bits = expect(message, sizeof(Float) == 4 ? Wire::fixed32 : Wire::fixed64).value();
      out.add_number(load_unaligned<Bits>(bits.read().data()));
    }
  }

  void dimensions(Message& message, Dims& out) const {
    numbers(message, [&](std::int64_t value) {
      if (out.size() == limits::rank) fail(cat("a tensor has more than ", limits::rank, " dimensions"));
      out.push_back(static_cast<std::int32_t>(value));
    });
  }

  std::int32_t storage(Message message, std::int32_t type) {
    std::int32_t id = 0;
    Storage made{dtype_for(type)};
    Joined elements;
    const auto require = [&](bool suits) {
      if (!suits) fail(cat("a storage holds other data than its type, ", type, ", says"));
    };
    const auto integer = [&](std::int64_t value) {
      switch (type) {
        case boolean: return elements.add_number(value != 0);
        case char16:
        case int16: return elements.add_number(static_cast<std::int16_t>(value));
        case int32: return elements.add_number(static_cast<std::int32_t>(value));
        case int64: return elements.add_number(value);
        default: count(0); made.descriptor.push_back(value);
      }
    };
    while (message.next()) {
      switch (message.tag()) {
        case 2:
          require(type == float32);
          floats<float>(message, elements);
          break;
        case 3:
          require(type == float64);
          floats<double>(message, elements);
          break;
        case 4:
          require(type == boolean);
          numbers(message, integer);
          break;
        case 5:
          require(type == text);
          count(0);
          made.strings.emplace_back(std::string(bytes(message)));
          break;
        case 6:
          require(type == int32 || type == int16 || type == char16 || type == float32);
          numbers(message, integer);
          break;
        case 7:
          require(type == int64);
          numbers(message, integer);
          break;
        case 8:
          require(type == byte_string || (type == float32 && made.bytes.empty()));
          count(0);
          if (type == byte_string) {
            made.strings.emplace_back(Bytes(std::string(bytes(message))));
          } else {
            made.bytes = unread(message);
          }
          break;
        case 9: id = number32(message); break;
        default: message.skip();
      }
    }
    if (elements.empty() && made.strings.empty()) return id;
    made.elements = elements.take(input_);
    if (const auto known = storages_.find(id); known == storages_.end()) {
      storages_.emplace(id, std::move(made));
    } else if (!same(known->second, made)) {
      fail(cat("two different storages have the id ", id));
    }
    return id;
  }

  bool same(const Storage& a, const Storage& b) const {
    const auto as_tensor = [](const Buffer& buffer) {
      return Value(TensorView(buffer, 0, DType::uint8, {static_cast<std::int64_t>(buffer.size)}));
    };
    return a.dtype == b.dtype && a.strings == b.strings && as_tensor(a.elements) == as_tensor(b.elements) &&
           as_tensor(input_.buffer(a.bytes)) == as_tensor(input_.buffer(b.bytes));
  }

  /// One with no storage is null, and is left out.
  void add_tensor(Message message, const std::string& slot, std::vector<Tensor>& out) {
    count(0, slot.size());
    Tensor tensor{slot};
    std::optional<Message> data;
    while (message.next()) {
      switch (message.tag()) {
        case 1: tensor.type = number32(message); break;
        case 2: dimensions(message, tensor.shape); break;
        case 3: dimensions(message, tensor.strides); break;
        case 4: tensor.offset = number32(message); break;
        case 7: tensor.scalar = number(message) != 0; break;
        case 8: data = nested(message); break;
        case 10:
          if (const std::int64_t kind = number(message); kind != 0) {
            if (kind != 1) fail(cat(quote(slot), " is neither dense nor quantised"));
            tensor.quantized = true;
          }
          break;
        default: message.skip();
      }
    }
    if (!data) return;
    tensor.storage = storage(*data, tensor.type);
    out.push_back(std::move(tensor));
  }

  void map_entry(Message message, const std::string& prefix, Layer& owner, std::size_t depth) {
    std::string_view key;
    Message value;
    while (message.next()) {
      switch (message.tag()) {
        case 1: key = bytes(message); break;
        case 2: value = nested(message); break;
        default: message.skip();
      }
    }
    // Its tensors are there only to carry the storages.
    Layer carrier;
    attribute(value, cat(prefix, key), prefix.empty() && key == "global_storage" ? carrier : owner,
              depth + 1);
  }

  /// The kinds of value that attributes and arrays number alike. False for any other field.
  bool common_value(Message& message, const std::string& slot, std::optional<std::size_t> index, Layer& owner,
                    std::vector<std::string>& texts, std::size_t depth) {
    const auto add = [&](std::string item) {
      count(depth);
      texts.push_back(std::move(item));
    };
    const auto add_floats = [&]<typename Float>(Float /*type*/, Message& from) {
      Joined joined;
      floats<Float>(from, joined);
      const std::string_view all = joined.read();
      for (std::size_t at = 0; at < all.size(); at += sizeof(Float))
        add(float_text(load_unaligned<Float>(all.data() + at)));
    };
    const auto place = [&] { return index ? cat(slot, "/", *index) : slot; };
    switch (message.tag()) {
      case 3:
      case 4:
      case 11: numbers(message, [&](std::int64_t value) { add(cat(value)); }); break;
      case 5: add_floats(0.0F, message); break;
      case 6: add_floats(0.0, message); break;
      case 7: add(std::string(bytes(message))); break;
      case 8: numbers(message, [&](std::int64_t value) { add(value != 0 ? "true" : "false"); }); break;
      case 9:
      case 12: {
        // A regulariser or an initialiser: its kind, then its numbers.
        const std::size_t kind = texts.size();
        add("0");
        for (Message method = nested(message); method.next();) {
          switch (method.tag()) {
            case 1: texts[kind] = cat(number(method)); break;
            case 2: add_floats(0.0, method); break;
            default: method.skip();
          }
        }
        break;
      }
      case 10: add_tensor(nested(message), place(), owner.tensors); break;
      case 13:
        // A null module is written as an empty one.
        if (const Message held = nested(message); !held.rest().empty()) {
          count(depth, slot.size());
          owner.held.emplace_back(layer(held, depth + 1)).slot = place();
        }
        break;
      case 14:
        for (Message list = nested(message); list.next(2);)
          map_entry(nested(list), place() + "/", owner, depth);
        break;
      default: return false;
    }
    return true;
  }

  void data_formats(Message& message, std::vector<std::string>& texts) {
    numbers(message, [&](std::int64_t format) {
      count(0);
      texts.emplace_back(format == 0 ? "NCHW" : "NHWC");
    });
  }

  std::string shape(Message message, std::size_t depth) {
    count(depth);
    Dims dims;
    std::vector<std::string> items;
    while (message.next()) {
      switch (message.tag()) {
        case 3: dimensions(message, dims); break;
        case 4: items.push_back(shape(nested(message), depth + 1)); break;
        default: message.skip();
      }
    }
    for (const std::int64_t length : dims) items.push_back(cat(length));
    return cat("(", join(items, ", "), ")");
  }

  void array(Message message, const std::string& slot, Layer& owner, std::vector<std::string>& texts,
             std::size_t depth) {
    for (std::size_t index = 0; message.next();) {
      if (common_value(message, slot, index, owner, texts, depth)) {
        ++index;
      } else if (message.tag() == 15) {
        data_formats(message, texts);
      } else if (message.tag() == 17) {
        texts.push_back(shape(nested(message), depth));
      } else {
        message.skip();
      }
    }
  }

  /// Goes by the field that is present, since BigDL does not always set the declared type.
  void attribute(Message message, const std::string& slot, Layer& owner, std::size_t depth) {
    count(depth, slot.size());
    std::vector<std::string> texts;
    while (message.next()) {
      if (common_value(message, slot, std::nullopt, owner, texts, depth)) continue;
      switch (message.tag()) {
        case 15: array(nested(message), slot, owner, texts, depth); break;
        case 16: data_formats(message, texts); break;
        case 18: texts.push_back(shape(nested(message), depth)); break;
        default: message.skip();
      }
    }
    if (!texts.empty()) owner.settings[slot] = std::move(texts);
  }

  const InputFile& input_;
  Storages& storages_;
  std::size_t items_ = 0;
  std::size_t name_bytes_ = 0;
};

constexpr std::size_t longest_class_name = 1023;

bool is_class_name(std::string_view name) {
  return name.size() <= longest_class_name && name.find('.') != std::string_view::npos &&
         std::ranges::all_of(
             name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '$'; });
}

}  // namespace

std::optional<DType> dtype_for(std::int32_t type) {
  switch (type) {
    case int32: return DType::int32;
    case int64: return DType::int64;
    case float32: return DType::float32;
    case float64: return DType::float64;
    case boolean: return DType::boolean;
    case char16: return DType::uint16;
    case int16: return DType::int16;
    default: return {};
  }
}

bool is_module(Stretch bytes) {
  // There is no magic number. The class is field 7, and it and all before it are length-delimited.
  const std::string_view key = bytes.head(1);
  if (key.empty() || (key[0] & 7) != 2 || static_cast<unsigned char>(key[0]) >> 3 > 7) return false;
  try {
    Message message(bytes);
    for (std::size_t i = 0; i <= most_items && message.next(); ++i) {
      if (message.wire_type() != Wire::length_delimited || message.tag() > 7) return false;
      if (message.tag() == 7) return is_class_name(message.value().head(longest_class_name + 1));
      message.skip();
    }
  } catch (const protozero::exception&) {
    // It may be cut short, which `parse_module` reports.
  }
  return bytes.head(1 << 16).find("com.intel.analytics.") != std::string_view::npos;
}

Layer parse_module(const InputFile& input, Storages& storages) {
  Parser parser(input, storages);
  try {
    return parser.layer(Message(input.bytes()), 0);
  } catch (const protozero::exception& error) {
    parser.fail(cat("its protobuf is malformed (", error.what(), ")"));
  }
}

}  // namespace mstore::bigdl
