#include "formats/io/json.hpp"

#include <boost/multiprecision/cpp_int.hpp>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "tensor/layout.hpp"
#include "tensor/numbers.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"

namespace mstore {
namespace {

using Json = nlohmann::json;

/// Builds a `Value` directly: the library's own ordered objects take quadratic time.
class ValueBuilder final : public Json::json_sax_t {
 public:
  explicit ValueBuilder(const std::string& origin) : origin_(origin) {}

  bool null() override { return add({}); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Dict()); }
  bool start_array(std::size_t /*size*/) override { return open(List()); }
  bool key(string_t& name) override {
    open_.back().as<Dict>().append(name, {});
    return true;
  }
  bool end_object() override {
    std::unordered_set<std::string_view> seen;
    for (const Member& member : open_.back().as<Dict>().members) {
      const auto& name = std::get<std::string>(member.key);
      if (!seen.insert(name).second) fail(cat("the key ", quote(name), " appears twice; remove one"));
    }
    return end_array();
  }
  bool end_array() override {
    Value closed = std::move(open_.back());
    open_.pop_back();
    return add(std::move(closed));
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view message = error.what();
    const bool early_bracket = message.find("unexpected '}'") != std::string_view::npos ||
                               message.find("unexpected ']'") != std::string_view::npos;
    fail(cat(printable(message.substr(message.find("] ") + 2, 300)),
             early_bracket ? "; if a comma comes before that bracket, remove it" : ""));
  }

  Value root;

 private:
  [[noreturn]] void fail(const std::string& cause) const {
    throw FormatError(cat(quote(origin_), " has bad JSON: ", cause));
  }

  bool open(Value container) {
    if (open_.size() >= limits::tree_depth)
      fail(cat("it is nested deeper than the limit of ", limits::tree_depth));
    open_.push_back(std::move(container));
    return true;
  }
  bool add(Value value) {
    if (++count_ > 2 * limits::tree_nodes)
      fail(cat("it passes the limit of ", 2 * limits::tree_nodes, " values"));
    if (open_.empty()) {
      root = std::move(value);
    } else if (auto* dict = open_.back().get_if<Dict>()) {
      dict->members.back().value = std::move(value);
    } else {
      open_.back().as<List>().items.push_back(std::move(value));
    }
    return true;
  }

  const std::string& origin_;
  std::vector<Value> open_;
  std::size_t count_ = 0;
};

class JsonWriter {
 public:
  explicit JsonWriter(unsigned indent) : indent_(indent) {}

  void write(const Value& value) {
    std::visit([&](const auto& held) { put(held); }, value.variant());
  }

  std::string out;

 private:
  void put(std::monostate /*none*/) { out += "null"; }
  void put(bool value) { out += value ? "true" : "false"; }
  void put(std::int64_t value) { out += std::to_string(value); }
  void put(const std::string& value) { out += json_string(value); }
  void put(const DTypeValue& value) { out += json_string(info(value.dtype).name); }
  void put(const TensorView& value) { put(cat(info(value.dtype()).name, shape_text(value.shape()))); }
  void put(const Composite& value) {
    put(Dict{{"kind", value.kind}, {"parts", value.parts}, {"attrs", value.attrs}});
  }
  void put(const List& value) { put_items(value.items); }
  void put(const Tuple& value) { put_items(value.items); }

  void put(double value) {
    out += std::isfinite(value) ? Json(value).dump()
           : std::isnan(value)  ? "\"NaN\""
           : value > 0          ? "\"Infinity\""
                                : "\"-Infinity\"";
  }
  void put(const BigInt& value) {
    boost::multiprecision::cpp_int number;
    const std::vector<unsigned char> bytes(value.bytes.begin(), value.bytes.end());
    if (!bytes.empty()) import_bits(number, bytes.begin(), bytes.end(), 8, false);
    if (!bytes.empty() && bytes.back() >= 0x80)
      number -= boost::multiprecision::cpp_int(1) << (8 * bytes.size());
    out += number.str();
  }
  void put(const Bytes& value) {
    out += '"';
    for (const char byte : value.view())
      out += {"0123456789abcdef"[(byte >> 4) & 15], "0123456789abcdef"[byte & 15]};
    out += '"';
  }
  void put(const Scalar& value) { write(plain_number(value)); }
  void put(const Record& value) {
    if (value.form == Record::Form::call && (value.type == "torch.Size" || value.type == "builtins.set"))
      return put_items(value.items);
    Dict parts{{"type", value.type}};
    if (!value.args.empty()) parts.append("args", List{value.args});
    if (!value.state.is_none()) parts.append("state", value.state);
    if (!value.items.empty()) parts.append("items", List{value.items});
    List pairs;
    for (const auto& [key, member] : value.pairs) pairs.items.emplace_back(List{{key, member}});
    if (!pairs.items.empty()) parts.append("pairs", std::move(pairs));
    put(parts);
  }
  void put(const Dict& value) {
    if (const std::optional<Record> record = is_dict_record(value) ? std::nullopt : as_record(value))
      return put(*record);
    out += '{';
    ++depth_;
    for (const Member& member : value.members) {
      if (&member != value.members.data()) out += ',';
      new_line();
      out += json_string(key_text(member.key)) + (indent_ > 0 ? ": " : ":");
      write(member.value);
    }
    --depth_;
    if (!value.members.empty()) new_line();
    out += '}';
  }
  void put_items(const std::vector<Value>& items) {
    const bool tall = !items.empty() && items[0].get_if<Dict>() != nullptr;
    out += '[';
    ++depth_;
    for (const Value& item : items) {
      if (&item != items.data()) out += indent_ > 0 && !tall ? ", " : ",";
      if (tall) new_line();
      write(item);
    }
    --depth_;
    if (tall) new_line();
    out += ']';
  }
  void new_line() {
    if (indent_ > 0) out.append("\n").append(depth_ * indent_, ' ');
  }

  std::size_t indent_;
  std::size_t depth_ = 0;
};

}  // namespace

Value parse_json(std::string_view text, const std::string& origin) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.substr(0, 2).find('\0') != std::string::npos) {
    throw FormatError(
        cat(quote(origin), " looks like UTF-16, and JSON must be UTF-8; save it again as UTF-8"));
  }
  ValueBuilder builder(origin);
  Json::sax_parse(text, &builder);
  return std::move(builder.root);
}

std::string to_json(const Value& value, unsigned indent) {
  JsonWriter writer(indent);
  writer.write(value);
  return std::move(writer.out);
}

std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace mstore
