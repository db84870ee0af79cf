#include "remote/backends/http.hpp"

#include "base/sha256.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "remote/backends/web.hpp"

namespace mstore::remote {
namespace {

constexpr int most_redirects = 10;

class HttpBackend final : public WebBackend {
 public:
  explicit HttpBackend(net::Url base) : base_(std::move(base)), location_(base_.shown()) {}

  const std::string& location() const override { return location_; }

  void require_writable() const override {
    throw UnsupportedError(cat(quote(location_),
                               " is served over HTTP, and can only be read; make changes in "
                               "the folder or the s3:// bucket behind it"));
  }
  void put(const Call&, const std::string&, std::span<const std::byte>,
           const std::function<void(std::int64_t)>&) override {
    require_writable();
  }
  std::optional<std::string> put_if(const Call&, const std::string&, std::span<const std::byte>,
                                    const std::string&) override {
    require_writable();
    return std::nullopt;
  }
  void remove(const Call&, std::span<const std::string>) override { require_writable(); }
  void list(const Call&, const std::string&, const std::function<void(const Listed&)>&) override {
    throw UnsupportedError(cat(quote(location_),
                               " is served over HTTP, which cannot list files; use the "
                               "folder or the s3:// bucket behind it"));
  }

 private:
  net::Response attempt(const Call& call, const std::string& key, net::Request request) override {
    net::Url url = base_;
    url.path += "/" + net::escape(key, "/");
    for (int redirects = 0;; ++redirects) {
      net::Request hop = request;
      hop.url = url.text();
      const bool at_home = url.origin() == base_.origin();
      hop.netrc = at_home && base_.user.empty();
      if (at_home && !base_.user.empty()) {
        const char* const colon = base_.user.find(':') == std::string::npos ? ":" : "";
        hop.headers.emplace_back("authorization", "Basic " + net::base64(net::unescape(base_.user) + colon));
      }
      net::Response response = client_.send(call, hop);
      note_date(response);
      if (!response.is_redirect()) return response;

      const std::optional<net::Url> next = url.resolve(response.header("location"));
      const auto astray = [&](std::string_view how) {
        return RemoteError(cat(cannot("read", key), printable(url.origin()), " redirects it ", how),
                           response.status);
      };
      if (!next) throw astray("to no http or https address");
      if (url.scheme == "https" && next->scheme == "http")
        throw astray(cat("to ", printable(next->origin()), ", which is not encrypted"));
      if (redirects == most_redirects) throw astray("in a circle");
      url = *next;
    }
  }

  bool says_missing(const net::Response& response) const override {
    return response.status == 404 || response.status == 410;
  }

  RemoteError refusal(std::string_view action, const std::string& key,
                      const net::Response& response) override {
    std::string_view advice;
    if (response.status == 401) {
      advice = base_.user.empty() ? "; give a user and password in the URL or in ~/.netrc"
                                  : "; check the URL's user and password";
    } else if (response.status == 403) {
      advice =
          "; either you may not read it, or it is not there and the server hides that, as a bucket does from "
          "those who may not list it";
    } else if (response.status == 407) {
      advice = "; the proxy wants a user and password in its variable";
    }
    return RemoteError(cat(cannot(action, key), "the server answers ", response.status, advice),
                       response.status);
  }

  std::string tag_of(const net::Response& head, std::string_view body) const override {
    const std::string etag = etag_in(head.header("etag"));
    return etag.empty() ? Sha256::of(bytes_of(body)).hex() : etag;
  }

  /// Only one that looks like a hash. Web servers make theirs of a file's size and time, often in whole
  /// seconds, which two states may share.
  std::string etag_in(const std::string& tag) const override {
    const bool is_hash = tag.size() >= 34 && tag.front() == '"' && tag.back() == '"' &&
                         tag.find_first_not_of("0123456789abcdef", 1) == tag.size() - 1;
    return is_hash ? tag : "";
  }

  const net::Url base_;
  const std::string location_;
  const net::Client client_;
};

}  // namespace

std::shared_ptr<Backend> open_http(net::Url url) {
  while (url.path.ends_with('/')) url.path.pop_back();
  return std::make_shared<HttpBackend>(std::move(url));
}

}  // namespace mstore::remote
