#include "remote/backends/s3/xml.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/text.hpp"

namespace mstore::remote::s3 {
namespace {

constexpr int deepest_element = 16;
constexpr std::size_t most_elements = 100'000;

void append_utf8(std::string& out, std::uint32_t code) {
  const int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  const std::uint32_t lead = following == 0 ? 0 : (0xFF80U >> following) & 0xFF;
  out += static_cast<char>(lead | (code >> (6 * following)));
  for (int i = following - 1; i >= 0; --i) out += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3F));
}

bool append_entity(std::string& out, std::string_view name) {
  for (const std::string_view known : {"&amp", "<lt", ">gt", "\"quot", "'apos"}) {
    if (name != known.substr(1)) continue;
    out += known[0];
    return true;
  }
  if (!name.starts_with('#')) return false;
  const bool hexadecimal = name.starts_with("#x");
  name.remove_prefix(hexadecimal ? 2 : 1);
  std::uint32_t code = 0;
  const auto [end, error] =
      std::from_chars(name.data(), name.data() + name.size(), code, hexadecimal ? 16 : 10);
  if (error != std::errc() || end != name.data() + name.size() || code > 0x10FFFF) return false;
  append_utf8(out, code);
  return true;
}

class XmlReader {
 public:
  explicit XmlReader(std::string_view document) : rest_(document) {}

  bool read_document(Xml& root) {
    skip("\xEF\xBB\xBF");
    return skip_prologue() && read_element(root, 1) && skip_prologue() && rest_.empty();
  }

 private:
  bool skip(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  std::string_view take_until_any(std::string_view stops) {
    const std::string_view taken = rest_.substr(0, rest_.find_first_of(stops));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::optional<std::string_view> take_through(std::string_view end) {
    const std::string_view taken = rest_.substr(0, rest_.find(end));
    rest_.remove_prefix(taken.size());
    return skip(end) ? std::optional(taken) : std::nullopt;
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool skip_prologue() {
    for (;;) {
      skip_space();
      const char* const end = skip("<?") ? "?>" : skip("<!--") ? "-->" : nullptr;
      if (end == nullptr) return true;
      if (!take_through(end)) return false;
    }
  }

  bool read_element(Xml& element, int depth) {
    if (depth > deepest_element || ++elements_ > most_elements || !skip("<")) return false;
    const std::string_view name = take_until_any(" \t\r\n/>");
    if (name.empty() || name[0] == '!' || name[0] == '?') return false;
    element.name = name.substr(name.find(':') + 1);
    for (;;) {
      take_until_any("\"'/>");
      if (skip("/>")) return true;
      if (skip(">")) break;
      if (!(skip("\"") ? take_through("\"") : skip("'") ? take_through("'") : std::nullopt)) return false;
    }
    while (!skip("</")) {
      if (!read_content(element, depth)) return false;
    }
    if (!skip(name)) return false;
    skip_space();
    return skip(">");
  }

  bool read_content(Xml& element, int depth) {
    if (skip("<!--")) return take_through("-->").has_value();
    if (skip("<![CDATA[")) {
      const auto text = take_through("]]>");
      element.text += text.value_or("");
      return text.has_value();
    }
    if (rest_.starts_with('<')) return read_element(element.children.emplace_back(), depth + 1);
    if (skip("&")) return append_entity(element.text, take_through(";").value_or(""));
    element.text += take_until_any("<&");
    return !rest_.empty();
  }

  std::string_view rest_;
  std::size_t elements_ = 0;
};

}  // namespace

std::optional<Xml> Xml::parse(std::string_view document) {
  Xml root;
  if (!XmlReader(document).read_document(root)) return std::nullopt;
  return root;
}

std::string Xml::escape(std::string_view plain) {
  std::string out;
  for (const char c : plain) {
    const int code = static_cast<unsigned char>(c);
    out += c == '&' || c == '<' || c == '>' || code < ' ' ? cat("&#", code, ";") : std::string(1, c);
  }
  return out;
}

std::string Xml::text_at(std::initializer_list<std::string_view> path) const {
  const Xml* at = this;
  for (const std::string_view child : path) {
    const auto found = std::ranges::find(at->children, child, &Xml::name);
    if (found == at->children.end()) return "";
    at = &*found;
  }
  return at->text;
}

}  // namespace mstore::remote::s3
