#include "remote/backends/s3/listing.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "remote/backends/s3/xml.hpp"

namespace mstore::remote::s3 {
namespace {

/// 300 TiB of packs.
constexpr std::uint64_t most_listed_keys = 10'000'000;
constexpr std::size_t most_pages = 100'000;
/// A bucket with versions gives empty pages where many objects have been deleted.
constexpr unsigned most_empty_pages = 1000;
constexpr std::size_t longest_key = 1024;
constexpr std::size_t longest_token = 8192;

}  // namespace

std::optional<std::vector<Listed>> Listing::read(std::string_view page) {
  const std::optional<Xml> result = Xml::parse(page);
  if (!result || result->name != "ListBucketResult") return std::nullopt;
  std::vector<Listed> objects;
  std::string greatest;
  for (const Xml& entry : result->children) {
    if (entry.name != "Contents") continue;
    std::string key = entry.text_at({"Key"});
    const std::optional<std::uint64_t> size = parse_count(entry.text_at({"Size"}));
    if (!size) return std::nullopt;
    if (!key.starts_with(prefix_) || key.size() > longest_key)
      throw RemoteError(cat("the server lists ", quote(key), ", which was not asked for"), 200);
    greatest = std::max(greatest, key);
    // Neither a folder's marker nor what lies deeper is one of its objects.
    const std::string_view name = std::string_view(key).substr(prefix_.size());
    if (!name.empty() && name != "." && name != ".." && name.find('/') == std::string_view::npos)
      objects.push_back({std::move(key), *size});
  }

  const bool more = result->text_at({"IsTruncated"}) == "true";
  token_ = more ? result->text_at({"NextContinuationToken"}) : "";
  if (more && (token_.empty() || token_.size() > longest_token))
    throw RemoteError("the server gives no token for the next page; it must support ListObjectsV2", 200);
  empty_pages_ = greatest.empty() ? empty_pages_ + 1 : 0;
  if (more && (!tokens_.insert(Sha256::of(bytes_of(token_))).second || empty_pages_ > most_empty_pages ||
               (!greatest.empty() && greatest <= greatest_key_)))
    throw RemoteError("the server's pages make no progress", 200);
  greatest_key_ = std::max(greatest_key_, greatest);
  keys_ += objects.size();
  if (keys_ > most_listed_keys || tokens_.size() > most_pages)
    throw RemoteError(cat("it has over ", most_listed_keys, " objects or ", most_pages, " pages"), 200);
  return objects;
}

}  // namespace mstore::remote::s3
