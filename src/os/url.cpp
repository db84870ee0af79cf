#include "os/url.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore::os {

bool is_url(std::string_view path) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  // fsspec chains schemes, as in "simplecache::s3://".
  const auto in_scheme = [&](char c) {
    return is_letter(c) || std::string_view("0123456789+-._:").find(c) != std::string_view::npos;
  };
  const std::string_view first = path.substr(0, path.find('/'));
  return first.size() < path.size() && first.ends_with(':') && is_letter(first[0]) &&
         std::ranges::all_of(first, in_scheme);
}

void refuse_url(std::string_view path) {
  if (!is_url(path)) return;
  std::string_view way_out = "use a local or mounted path, and copy to or from there";
  if (path.starts_with("file:/")) way_out = "leave out 'file://'";
  if (path.starts_with("s3:/"))
    way_out = "a bucket is a remote, which you push to, pull from or read through a cache";
  throw ArgumentError(cat(quote(path), " is a URL, and a store or a file must be a path on this host; ",
                          way_out, ". For a folder that is really named ",
                          quote(path.substr(0, path.find('/'))), ", write ", quote(cat("./", path)),
                          " or its absolute path"));
}

}  // namespace mstore::os
