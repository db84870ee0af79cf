#include "net/url.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "base/text.hpp"

namespace mstore::net {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;
constexpr std::string_view allowed_in_urls = "%/?:@!$&'()*+,;=[]";

bool has_only(std::string_view text, std::string_view characters) {
  return text.find_first_not_of(characters) == nowhere;
}

bool is_host(std::string_view host) {
  if (host.starts_with('['))
    return host.size() > 2 && host.ends_with(']') &&
           has_only(host.substr(1, host.size() - 2), "0123456789abcdef:.");
  // libcurl turns an international name into ASCII.
  return !host.empty() && std::ranges::all_of(host, [](char c) {
    return static_cast<unsigned char>(c) >= 0x80 ||
           has_only({&c, 1}, "abcdefghijklmnopqrstuvwxyz0123456789-._");
  });
}

std::string without_dot_segments(std::string_view path) {
  std::string out;
  while (!path.empty()) {
    const std::string_view segment = path.substr(0, path.find('/', 1));
    path.remove_prefix(segment.size());
    if (segment == "/.." && !out.empty()) out.erase(out.rfind('/'));
    if (segment != "/." && segment != "/..") {
      out += segment;
    } else if (path.empty()) {
      out += '/';
    }
  }
  return out;
}

}  // namespace

std::optional<Url> Url::parse(std::string_view text) {
  Url url;
  const std::size_t scheme_end = text.find("://");
  url.scheme = lower_case(text.substr(0, scheme_end));
  if (scheme_end == nowhere || (url.scheme != "http" && url.scheme != "https")) return std::nullopt;
  text.remove_prefix(scheme_end + 3);
  text = text.substr(0, text.find('#'));
  if (const std::size_t mark = text.find('?'); mark != nowhere) {
    url.query = escape(text.substr(mark + 1), allowed_in_urls);
    text = text.substr(0, mark);
  }
  if (const std::size_t slash = text.find('/'); slash != nowhere) {
    url.path = escape(text.substr(slash), allowed_in_urls);
    text = text.substr(0, slash);
  }
  if (const std::size_t at = text.rfind('@'); at != nowhere) {
    url.user = text.substr(0, at);
    text.remove_prefix(at + 1);
  }
  if (const std::size_t colon = text.rfind(':'); colon != nowhere && !text.ends_with(']')) {
    std::uint16_t port = 0;
    const auto [end, error] = std::from_chars(text.data() + colon + 1, text.data() + text.size(), port);
    if (error != std::errc() || end != text.data() + text.size() || port == 0) return std::nullopt;
    if (port != (url.scheme == "http" ? 80 : 443)) url.port = cat(port);
    text = text.substr(0, colon);
  }
  url.host = lower_case(text);
  if (!is_host(url.host)) return std::nullopt;
  return url;
}

std::optional<Url> Url::resolve(std::string_view location) const {
  if (location.empty()) return std::nullopt;
  const std::size_t mark = location.find_first_of(":/?#");
  std::string base;
  if (location.starts_with("//")) {
    base = scheme + ":";
  } else if (location.starts_with('/')) {
    base = origin();
  } else if (location.starts_with('?')) {
    base = shown();
  } else if (mark == nowhere || location[mark] != ':') {
    base = cat(origin(), path.substr(0, path.rfind('/')), "/");
  }
  std::optional<Url> next = parse(cat(base, location));
  if (!next) return next;
  next->user.clear();
  next->path = without_dot_segments(next->path);
  return next;
}

std::string Url::authority() const {
  return port.empty() ? host : cat(host, ":", port);
}

std::string Url::origin() const {
  return cat(scheme, "://", authority());
}

std::string Url::shown() const {
  return origin() + path;
}

std::string Url::text() const {
  return query.empty() ? shown() : cat(shown(), "?", query);
}

bool Url::host_is_an_address() const {
  return host.starts_with('[') || has_only(host, "0123456789.");
}

std::string without_secrets(std::string_view text) {
  const std::size_t scheme_end = text.find(":/");
  const std::size_t at = text.rfind('@');
  const std::size_t start =
      scheme_end < at ? std::min(text.find_first_not_of('/', scheme_end + 1), text.size()) : 0;
  const std::size_t mark = text.find('?');
  if (at == nowhere) return std::string(text.substr(0, mark));
  // A password may hold a question mark, and a query an at sign: then neither side is safe to show.
  return cat(text.substr(0, std::min(start, mark)), mark < at ? "..." : text.substr(at + 1, mark - at - 1));
}

std::string escape(std::string_view text, std::string_view keep) {
  std::string out;
  for (const char c : text) {
    if ((c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || has_only({&c, 1}, "0123456789-._~") ||
        keep.find(c) != nowhere) {
      out += c;
    } else {
      const auto byte = static_cast<unsigned char>(c);
      out += {'%', "0123456789ABCDEF"[byte >> 4], "0123456789ABCDEF"[byte & 15]};
    }
  }
  return out;
}

std::string unescape(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::uint8_t byte = 0;
    const char* const digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      out += static_cast<char>(byte);
      i += 2;
    } else {
      out += text[i];
    }
  }
  return out;
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string out;
  for (std::size_t i = 0; i < bytes.size(); i += 3) {
    const std::string_view three = bytes.substr(i, 3);
    std::uint32_t bits = 0;
    for (std::size_t k = 0; k < three.size(); ++k)
      bits |= std::uint32_t{static_cast<std::uint8_t>(three[k])} << (16 - 8 * k);
    for (std::size_t k = 0; k < 4; ++k)
      out += k <= three.size() ? alphabet[(bits >> (18 - 6 * k)) & 63] : '=';
  }
  return out;
}

}  // namespace mstore::net
