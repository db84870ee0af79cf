#include <algorithm>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "net/url.hpp"
#include "os/file.hpp"
#include "os/url.hpp"
#include "remote/backend.hpp"
#include "remote/backends/folder.hpp"
#include "remote/backends/http.hpp"
#include "remote/backends/s3/bucket.hpp"

namespace mstore::remote {
namespace {

ArgumentError no_remote(std::string_view location, std::string_view why) {
  return ArgumentError(cat(quote(net::without_secrets(location)), " is not a remote: ", why));
}

std::string_view advice_for_scheme(std::string_view scheme) {
  if (scheme == "gs" || scheme == "gcs")
    return "for Google Cloud Storage, write s3://BUCKET/PREFIX, and set "
           "AWS_ENDPOINT_URL=https://storage.googleapis.com and an HMAC key";
  if (scheme == "az" || scheme == "azure" || scheme.starts_with("abfs") || scheme.starts_with("wasb"))
    return "Azure's protocol is not supported; push to a folder, copy that to the container, and read it by "
           "its "
           "https:// address";
  if (scheme == "hf") return "to take a model from the hub, use 'mstore import hf://ORG/MODEL NAME'";
  if (scheme == "s3a" || scheme == "s3n" || scheme == "r2" || scheme == "minio")
    return "write s3://BUCKET/PREFIX, and set AWS_ENDPOINT_URL for a service other than AWS";
  return "use s3://BUCKET/PREFIX, an http(s):// address, or a folder";
}

std::shared_ptr<Backend> open_s3_location(std::string_view location, std::string_view rest) {
  while (rest.ends_with('/')) rest.remove_suffix(1);
  const std::string_view bucket = rest.substr(0, rest.find('/'));
  const std::string_view path = rest.substr(bucket.size());
  if (bucket.starts_with("arn:") || bucket.ends_with("--x-s3"))
    throw no_remote(location,
                    "ARNs and directory buckets are not supported; name an ordinary bucket, or an "
                    "access point's alias");
  if ((bucket.find_first_of(":@") != std::string_view::npos && rest.find('@') != std::string_view::npos) ||
      rest.find('?') != std::string_view::npos)
    throw no_remote(location, "keys and settings come from the AWS_* variables and files, not from the URL");
  if (bucket.empty() || bucket.size() > 255 || net::escape(bucket) != bucket || bucket.starts_with('.'))
    throw no_remote(location,
                    "write s3://BUCKET/PREFIX, with letters, digits, dots and hyphens in the bucket's "
                    "name; a server's address belongs in AWS_ENDPOINT_URL");
  const std::string closed = cat(path, "/");
  if (std::ranges::any_of(std::initializer_list<std::string_view>{"//", "/./", "/../"},
                          [&](std::string_view part) { return closed.find(part) != std::string::npos; }))
    throw no_remote(location,
                    "its prefix has an empty part, '.' or '..', which servers read in different ways");
  if (!is_utf8(closed) || std::ranges::any_of(path, [](unsigned char c) { return c < ' '; }))
    throw no_remote(location, "its prefix must be UTF-8, without control characters");
  if (path.size() > 900) throw no_remote(location, "its prefix may have at most 900 bytes");
  return s3::open_bucket(std::string(bucket), closed.substr(1));
}

std::shared_ptr<Backend> open_folder_location(std::string path) {
  path = os::absolute(path);
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return open_folder(path);
}

}  // namespace

std::shared_ptr<Backend> open_backend(const std::string& location) {
  if (location.empty() || location.find('\0') != std::string::npos)
    throw no_remote(location, advice_for_scheme(""));
  if (!os::is_url(location)) return open_folder_location(location);

  const std::size_t colon = location.find(":/");
  const std::string scheme = lower_case(location.substr(0, colon));
  // A path library leaves one of the two slashes.
  const bool two_slashes = location.compare(colon, 3, "://") == 0;
  const std::string rest = location.substr(colon + (two_slashes ? 3 : 2));
  if (scheme == "s3") return open_s3_location(location, rest);
  if (scheme == "http" || scheme == "https") {
    std::optional<net::Url> url = net::Url::parse(cat(scheme, "://", rest));
    if (!url)
      throw no_remote(location,
                      "its host or port is malformed; in a password, write '/', '?' and '#' as %2F, "
                      "%3F and %23");
    return open_http(std::move(*url));
  }
  if (scheme != "file") throw no_remote(location, advice_for_scheme(scheme));
  const std::string host = two_slashes ? rest.substr(0, rest.find('/')) : "";
  const std::string path = net::unescape(two_slashes ? rest.substr(host.size()) : "/" + rest);
  if ((!host.empty() && host != "localhost") || path.empty() || path.find('\0') != std::string::npos)
    throw no_remote(location, "write file:///PATH, with three slashes, or just the path");
  return open_folder_location(path);
}

}  // namespace mstore::remote
