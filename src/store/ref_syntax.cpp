#include "store/ref_syntax.hpp"

#include <algorithm>
#include <charconv>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "mstore/limits.hpp"

namespace mstore {
namespace {

bool looks_like_number(const std::string& text) {
  return text.size() > 1 && text[0] == 'v' && text.find_first_not_of("0123456789", 1) == std::string::npos;
}

constexpr std::string_view seal_prefix = "sha256:";

/// Empty if it has none.
std::string fault_of(const std::string& word) {
  if (word.empty()) return "it is empty";
  if (word.size() > limits::ref_bytes) return cat("the limit is ", limits::ref_bytes, " bytes");
  if (word.find_first_of(":@") != std::string::npos) return "':' and '@' are kept for refs, such as NAME:TAG";
  return printable(word) != word ? "it must be UTF-8, with no control characters" : "";
}

void check_word(const std::string& word, std::string_view role) {
  if (const std::string fault = fault_of(word); !fault.empty())
    throw ArgumentError(cat(quote(word), " cannot be a ", role, ": ", fault));
}

Sha256 seal_in(const std::string& ref, std::size_t at) {
  const std::optional<Sha256> seal = Sha256::parse(lower_case(ref.substr(at + 1 + seal_prefix.size())));
  if (!seal)
    throw ArgumentError(cat(quote(ref), " is not a ref: a seal has all of its 64 hexadecimal digits"));
  if (ref.find(':') < at)
    throw ArgumentError(
        cat(quote(ref), " is not a ref: a seal follows the bare name, as in NAME@sha256:HEX"));
  return *seal;
}

std::string id_prefix_of(const std::string& ref, std::size_t at) {
  std::string prefix = lower_case(ref.substr(at + 1));
  if (prefix.empty() || prefix.find_first_not_of("0123456789abcdef") != std::string::npos)
    throw ArgumentError(cat(quote(ref), " is not a ref: '@' must be followed by the first digits of an id"));
  return prefix;
}

}  // namespace

void check_name(const std::string& name) {
  check_word(name, "model name");
}

void check_tag(const std::string& tag) {
  check_word(tag, "tag");
  if (looks_like_number(tag))
    throw ArgumentError(cat(quote(tag), " cannot be a tag: it reads as a version number"));
}

bool is_name(const std::string& text) {
  return fault_of(text).empty();
}

bool is_tag(const std::string& text) {
  return is_name(text) && !looks_like_number(text);
}

std::string seal_text(const Sha256& seal) {
  return cat(seal_prefix, seal.hex());
}

ParsedRef parse_ref(const std::string& ref) {
  const std::size_t split = ref.find_first_of(":@");
  ParsedRef parsed;
  parsed.name = ref.substr(0, split);
  check_name(parsed.name);
  if (split == std::string::npos) return parsed;

  const std::size_t at = ref.find('@');
  if (at != std::string::npos && ref.compare(at + 1, seal_prefix.size(), seal_prefix) == 0) {
    parsed.kind = ParsedRef::Kind::seal;
    parsed.seal = seal_in(ref, at);
    return parsed;
  }
  if (at != std::string::npos) parsed.id_prefix = id_prefix_of(ref, at);
  if (at == split) {
    parsed.kind = ParsedRef::Kind::id_prefix;
    return parsed;
  }

  parsed.text = ref.substr(split + 1, at - split - 1);
  if (looks_like_number(parsed.text)) {
    // A number too large to parse stays 0, which no version has.
    std::from_chars(parsed.text.data() + 1, parsed.text.data() + parsed.text.size(), parsed.number);
    parsed.kind = ParsedRef::Kind::number;
  } else {
    if (at != std::string::npos)
      throw ArgumentError(cat(quote(ref), " is not a ref: an id may follow a version number, but not a tag"));
    check_tag(parsed.text);
    parsed.kind = ParsedRef::Kind::tag;
  }
  return parsed;
}

}  // namespace mstore
