#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace mstore {

inline void append_to(std::string& out, std::string_view text) {
  out += text;
}
template <std::integral T>
void append_to(std::string& out, T number) {
  out += std::to_string(number);
}

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  (append_to(out, parts), ...);
  return out;
}

bool is_utf8(const std::string& text);
/// `code` is at most 0x10ffff.
void append_utf8(std::string& out, std::uint32_t code);

/// Of ASCII letters, in any locale.
std::string lower_case(std::string_view text);
/// Without white space at either end.
std::string_view trimmed(std::string_view text);
/// Empty unless it is digits alone, and fits.
std::optional<std::uint64_t> parse_count(std::string_view text);

/// Escapes what a terminal would act on, and bytes that are not UTF-8.
std::string printable(std::string_view text);

/// A user's text for a message: printable, cut short if long, and in quotes.
std::string quote(std::string_view text);

std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// The first few of `names`, quoted, and how many more there are.
std::string quote_some(const std::vector<std::string>& names);

/// "; did you mean 'x'?" if a candidate is close to `wanted`, else nothing.
std::string suggestion(std::string_view wanted, const std::vector<std::string>& candidates);

/// A name also matches itself, even if it holds glob characters.
bool matches_any(const std::vector<std::string>& globs, const std::string& name);

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}
inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace mstore
