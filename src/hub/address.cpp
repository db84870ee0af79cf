#include "hub/address.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "hub/hub.hpp"
#include "mstore/error.hpp"
#include "net/url.hpp"
#include "tree/names.hpp"

namespace mstore::hub {
namespace {

constexpr std::string_view hub_scheme = "hf:/";
constexpr std::size_t longest_name_part = 96;

bool is_name_part(std::string_view part) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '-' || c == '.';
  };
  return !part.empty() && part.size() <= longest_name_part && part[0] != '.' &&
         std::ranges::all_of(part, allowed) && part.find("--") == std::string_view::npos;
}

}  // namespace

bool is_address(std::string_view source) {
  return source.starts_with(hub_scheme);
}

Address Address::parse(const std::string& source) {
  const auto refuse = [&](std::string_view cause) {
    throw ArgumentError(cat(quote(source), " does not name a model on the hub: ", cause));
  };
  std::string rest = source.substr(hub_scheme.size());
  if (rest.starts_with('/')) rest.erase(0, 1);
  if (rest.ends_with('/')) rest.pop_back();

  const std::size_t at = rest.find('@');
  Address address{rest.substr(0, at)};
  if (at != std::string::npos) address.revision = net::unescape(rest.substr(at + 1));
  std::string& name = address.repository;
  if (name.starts_with("models/") && std::ranges::count(name, '/') == 2) name.erase(0, name.find('/') + 1);
  if (std::ranges::count(name, '/') > 1) {
    refuse(name.starts_with("datasets/") || name.starts_with("spaces/")
               ? "data sets and spaces cannot be imported"
               : "write hf://ORG/MODEL[@REVISION], and pick its files with select");
  }
  if (!is_name_part(name.substr(0, name.find('/'))) || !is_name_part(name.substr(name.find('/') + 1)))
    refuse("write hf://ORG/MODEL[@REVISION], with letters, digits, '-', '_' and '.'");
  if (!is_safe_relative_path(address.revision) || printable(address.revision) != address.revision)
    refuse("'@' must be followed by a branch, a tag or a commit");
  return address;
}

std::string Address::text() const {
  return cat("hf://", repository, revision == Address().revision ? "" : "@" + revision);
}

std::string Address::flat_name() const {
  std::string name = repository;
  if (const std::size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return name;
}

bool is_git_hash(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace mstore::hub
