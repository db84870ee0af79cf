#include "base/text.hpp"

#include <flatbuffers/util.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <numeric>

namespace mstore {
namespace {

bool is_control(int code) {
  const bool reorders_text = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || reorders_text;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

bool is_utf8(const std::string& text) {
  if (std::all_of(text.begin(), text.end(), [](unsigned char c) { return c < 0x80; })) return true;
  for (const char* at = text.c_str(); at < text.c_str() + text.size();) {
    if (flatbuffers::FromUTF8(&at) < 0) return false;
  }
  return true;
}

void append_utf8(std::string& out, std::uint32_t code) {
  flatbuffers::ToUTF8(code, &out);
}

std::string lower_case(std::string_view text) {
  std::string out(text);
  for (char& c : out) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return out;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

std::optional<std::uint64_t> parse_count(std::string_view text) {
  std::uint64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return count;
}

std::string printable(std::string_view text) {
  const std::string terminated(text);
  std::string out;
  for (const char* at = terminated.c_str(); at < terminated.c_str() + terminated.size();) {
    const char* next = at;
    const int code = flatbuffers::FromUTF8(&next);
    if (code < 0) next = at + 1;
    if (code >= 0 && !is_control(code)) {
      out.append(at, next);
    } else {
      for (const char* byte = at; byte < next; ++byte) {
        const auto value = static_cast<unsigned char>(*byte);
        out += {'\\', 'x', "0123456789abcdef"[value >> 4], "0123456789abcdef"[value & 15]};
      }
    }
    at = next;
  }
  return out;
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 400;
  return cat("'", printable(text.substr(0, longest)), text.size() > longest ? "...'" : "'");
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string out;
  for (const std::string& part : parts) {
    if (&part != parts.data()) out += separator;
    out += part;
  }
  return out;
}

std::string quote_some(const std::vector<std::string>& names) {
  constexpr std::size_t most = 12;
  std::vector<std::string> shown;
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i) shown.push_back(quote(names[i]));
  return join(shown, ", ") + (names.size() > most ? cat(" and ", names.size() - most, " more") : "");
}

std::string suggestion(std::string_view wanted, const std::vector<std::string>& candidates) {
  if (wanted.size() > 200) return "";
  std::size_t best = std::min<std::size_t>(1 + wanted.size() / 3, 4) + 1;
  const std::string* nearest = nullptr;
  for (const std::string& candidate : candidates) {
    if (candidate.size() >= wanted.size() + best || wanted.size() >= candidate.size() + best) continue;
    if (const std::size_t distance = edit_distance(wanted, candidate); distance < best) {
      best = distance;
      nearest = &candidate;
    }
  }
  if (nearest == nullptr && !wanted.empty()) {
    // A prefix left out, as in 'gpt2' for 'org/gpt2'.
    const auto longer = std::ranges::find_if(candidates, [&](const std::string& candidate) {
      return candidate.ends_with(cat("/", wanted)) || candidate.ends_with(cat(".", wanted));
    });
    if (longer != candidates.end()) nearest = &*longer;
  }
  return nearest != nullptr ? cat("; did you mean ", quote(*nearest), "?") : "";
}

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return std::any_of(globs.begin(), globs.end(), [&](const std::string& glob) {
    return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace mstore
