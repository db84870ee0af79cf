#include "remote/backends/s3/bucket.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <set>
#include <utility>

#include "base/fork.hpp"
#include "base/md5.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "remote/backends/s3/listing.hpp"
#include "remote/backends/s3/service.hpp"
#include "remote/backends/web.hpp"

namespace mstore::remote::s3 {
namespace {

constexpr std::uint64_t largest_put = 5ULL << 30;
constexpr std::size_t keys_in_a_batch = 1000;
constexpr std::uint64_t most_page_bytes = 16 << 20;
/// In a tag, between the ETag and Google's number for the object's state.
constexpr char generation_mark = ' ';

std::string content_md5(std::string_view body) {
  return net::base64(Md5().add(body).finish());
}

/// As a bucket does that retains objects by default, with Object Lock.
bool asks_for_md5(const net::Response& response) {
  return response.status == 400 &&
         lower_case(Fault::in(response.body).message).find("content-md5") != std::string::npos;
}

bool has_header_with(const net::Request& request, std::string_view word) {
  return std::ranges::any_of(
      request.headers, [&](const auto& header) { return header.first.find(word) != std::string::npos; });
}

std::string unquoted(const std::string& etag) {
  return etag.size() > 2 && etag.front() == '"' && etag.back() == '"' ? etag.substr(1, etag.size() - 2)
                                                                      : etag;
}

std::string_view permission_to(std::string_view action) {
  if (action == "read") return "s3:GetObject, and s3:ListBucket to be told that an object is not there";
  if (action == "write") return "s3:PutObject";
  return action == "list" ? "s3:ListBucket" : "s3:DeleteObject";
}

class Bucket final : public WebBackend {
 public:
  Bucket(std::string bucket, std::string prefix)
      : bucket_(std::move(bucket)),
        prefix_(std::move(prefix)),
        location_(cat("s3://", bucket_, "/", prefix_)) {
    location_.pop_back();
  }

  const std::string& location() const override { return location_; }

  std::string endpoint() const override {
    service();
    return *endpoint_.lock();
  }

  void put(const Call& call, const std::string& key, std::span<const std::byte> bytes,
           const std::function<void(std::int64_t)>& on_sent) override {
    Operation operation = upload(key, bytes);
    std::uint64_t told = 0;
    if (on_sent) {
      operation.request.on_sent = [&](std::uint64_t more) {
        // One attempt sends the body again if it has to be signed again.
        more = std::min(more, bytes.size() - told);
        told += more;
        on_sent(static_cast<std::int64_t>(more));
      };
    }
    const net::Response response = perform(call, "write", key, operation, [&](const net::Response* answer) {
      if (answer != nullptr && answer->ok() && Fault::in(answer->body).code.empty()) return true;
      if (told > 0) on_sent(-static_cast<std::int64_t>(told));
      told = 0;
      return false;
    });
    if (!response.ok()) throw refusal("write", key, response);
  }

  std::optional<std::string> put_if(const Call& call, const std::string& key,
                                    std::span<const std::byte> bytes, const std::string& tag) override {
    const auto put_under = [&](const char* condition, const std::string& value) {
      return conditional_put(call, key, bytes, condition, value);
    };
    if (const std::size_t mark = tag.find(generation_mark); mark != std::string::npos)
      return tag_after(put_under("x-goog-if-generation-match", tag.substr(mark + 1)));
    if (tag.empty()) {
      // Only an answer shows whose service is behind a private name.
      if (!answered_) head(call, key);
      return tag_after(service().is_google() ? put_under("x-goog-if-generation-match", "0")
                                             : put_under("if-none-match", "*"));
    }
    const Quoting known = quoting_;
    net::Response response = put_under("if-match", known == Quoting::bare ? unquoted(tag) : tag);
    if (known != Quoting::unknown || unquoted(tag) == tag) return tag_after(response);
    if (response.ok()) quoting_ = Quoting::quoted;
    if (response.status != 412 || head(call, key).header("etag") != tag) return tag_after(response);

    // It refused the right tag, as some versions of Ceph do for its quotes. A server that ignored a tag
    // without them would overwrite anything, so a wrong one goes first.
    if (put_under("if-match", std::string(32, '0')).ok())
      throw UnsupportedError(cannot("write", key) +
                             "the server ignores If-Match, so writers would undo each other");
    response = put_under("if-match", unquoted(tag));
    if (response.ok()) quoting_ = Quoting::bare;
    return tag_after(response);
  }

  void list(const Call& call, const std::string& folder,
            const std::function<void(const Listed&)>& visit) override {
    const std::string start = cat(prefix_, folder, "/");
    Listing listing(start);
    do {
      Operation operation{.query = {{"list-type", "2"}, {"prefix", start}, {"delimiter", "/"}},
                          .request = {.most_bytes = most_page_bytes}};
      if (!listing.token().empty()) operation.query["continuation-token"] = listing.token();
      std::optional<std::vector<Listed>> page;
      const net::Response response =
          perform(call, "list", folder, operation, [&](const net::Response* answer) {
            try {
              if (answer != nullptr && answer->ok()) page = listing.read(answer->body);
            } catch (const RemoteError& error) {
              throw RemoteError(cannot("list", folder) + error.what(), error.status());
            }
            return page.has_value();
          });
      if (!page) throw refusal("list", folder, response);
      for (const Listed& object : *page) visit({object.key.substr(prefix_.size()), object.size});
    } while (!listing.token().empty());
  }

  void remove(const Call& call, std::span<const std::string> keys) override {
    std::vector<std::string> singles;
    while (!keys.empty()) {
      const std::span<const std::string> batch = keys.first(std::min(keys.size(), keys_in_a_batch));
      keys = keys.subspan(batch.size());
      if (batch.size() == 1 || !takes_batches_ || !remove_batch(call, batch, singles))
        singles.insert(singles.end(), batch.begin(), batch.end());
    }
    call.together(singles.size(), net::connection_count(16), [&](const Call& branch, std::size_t i) {
      Operation operation{.key = prefix_ + singles[i], .request = {.method = "DELETE"}};
      const net::Response response = perform(branch, "delete", singles[i], operation);
      if (!response.ok() && !says_missing(response)) throw refusal("delete", singles[i], response);
    });
  }

 private:
  enum class Quoting : std::uint8_t { unknown, quoted, bare };
  /// Sees the outcome of each attempt, which is null without an answer. A 2xx that it does not accept is
  /// tried again.
  using Judge = std::function<bool(const net::Response*)>;

  Service& service() const {
    const auto made = service_.lock();
    if (!*made) {
      *made = std::make_unique<Service>(bucket_);
      // Not by the region that is learnt later, so that it names the same thing in every process.
      *endpoint_.lock() = cat(location_, " at ", (*made)->url().shown());
    }
    return **made;
  }

  net::Response send(const Call& call, Operation& operation) {
    const auto add_md5 = [&request = operation.request] {
      if (request.method != "PUT" || has_header_with(request, "content-md5")) return false;
      request.headers.emplace_back("content-md5", content_md5(text_of(request.body)));
      return true;
    };
    if (needs_md5_) add_md5();
    net::Response response = service().send(call, operation);
    if (asks_for_md5(response) && add_md5()) {
      needs_md5_ = true;
      response = service().send(call, operation);
    }
    note_date(response);
    answered_ = true;
    return response;
  }

  /// With retries. Gives an accepted 2xx, or the last answer that is not one.
  net::Response perform(const Call& call, std::string_view action, const std::string& key,
                        Operation& operation, const Judge& judge = nullptr) {
    const bool conditional = has_header_with(operation.request, "match");
    for (net::Retry attempts = retry(call);;) {
      net::Response response;
      try {
        response = send(call, operation);
      } catch (const net::ConnectionError& error) {
        if (judge) judge(nullptr);
        if (attempts.again(error)) continue;
        throw RemoteError(cannot(action, key) + error.what());
      }
      if (judge ? judge(&response) : response.ok() && Fault::in(response.body).code.empty()) return response;
      const bool collided = response.status == 409 && !conditional;
      if ((response.ok() || collided || may_pass(response)) && attempts.again(response)) continue;
      if (response.ok()) throw refusal(action, key, response);
      return response;
    }
  }

  Operation upload(const std::string& key, std::span<const std::byte> bytes) const {
    if (bytes.size() > largest_put) throw UnsupportedError(cannot("write", key) + "an object may hold 5 GiB");
    return {.key = prefix_ + key,
            .request = {
                .method = "PUT", .headers = {{"content-type", "application/octet-stream"}}, .body = bytes}};
  }

  net::Response head(const Call& call, const std::string& key) {
    Operation operation{.key = prefix_ + key, .request = {.method = "HEAD"}};
    return perform(call, "read", key, operation);
  }

  /// Gives a 2xx or a refusal. Repeating it is safe: at most one copy can meet the condition.
  net::Response conditional_put(const Call& call, const std::string& key, std::span<const std::byte> bytes,
                                const char* condition, const std::string& value) {
    Operation operation = upload(key, bytes);
    operation.request.headers.emplace_back(condition, value);
    // For a CDN in front of the bucket.
    operation.request.headers.emplace_back("cache-control", "no-cache");
    net::Response response = perform(call, "write", key, operation);
    if (response.ok() || response.status == 412 || response.status == 409 || says_missing(response))
      return response;
    if (response.status != 501) throw refusal("write", key, response);
    throw UnsupportedError(cat(refusal("write", key, response).what(),
                               "; the service lacks conditional writes, which a remote needs"));
  }

  /// Empty too for a write whose answer names no tag: the caller then reads back, and finds one.
  std::optional<std::string> tag_after(const net::Response& write) const {
    const std::string tag = write.ok() ? tag_of(write, "") : "";
    return tag.empty() ? std::nullopt : std::optional(tag);
  }

  /// False if the service has no such call. Adds the keys that it failed on to `left`, so that each gets
  /// retries and a message of its own.
  bool remove_batch(const Call& call, std::span<const std::string> keys, std::vector<std::string>& left) {
    std::string body = "<Delete xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Quiet>true</Quiet>";
    for (const std::string& key : keys)
      body += cat("<Object><Key>", Xml::escape(prefix_ + key), "</Key></Object>");
    body += "</Delete>";
    Operation operation{
        .query = {{"delete", ""}},
        .request = {.method = "POST",
                    .headers = {{"content-md5", content_md5(body)}, {"content-type", "application/xml"}},
                    .body = bytes_of(body),
                    .most_bytes = most_page_bytes}};
    std::optional<Xml> result;
    const net::Response response =
        perform(call, "delete", keys[0], operation, [&](const net::Response* answer) {
          if (answer != nullptr && answer->ok()) result = Xml::parse(answer->body);
          return result && result->name == "DeleteResult";
        });
    if (response.status == 400 || response.status == 405 || response.status == 501) {
      takes_batches_ = false;
      return false;
    }
    if (!response.ok()) throw refusal("delete", keys[0], response);
    // By our own keys, since the server's could be any.
    std::set<std::string> failed;
    for (const Xml& entry : result->children) {
      if (entry.name == "Error") failed.insert(entry.text_at({"Key"}));
    }
    for (const std::string& key : keys) {
      if (failed.contains(prefix_ + key)) left.push_back(key);
    }
    return true;
  }

  net::Response attempt(const Call& call, const std::string& key, net::Request request) override {
    Operation operation{.key = prefix_ + key, .request = std::move(request)};
    return send(call, operation);
  }

  net::Retry retry(const Call& call) override { return net::Retry(call, service().attempts()); }

  bool may_pass(const net::Response& response) const override {
    if (response.status != 400) return net::is_transient(response.status);
    const std::string code = Fault::in(response.body).code;
    return code == "RequestTimeout" || code == "IncompleteBody" || code == "BadDigest" ||
           code == "XAmzContentSHA256Mismatch" || code == "SlowDown" ||
           code.find("Throttl") != std::string::npos;
  }

  bool says_missing(const net::Response& response) const override {
    return response.status == 404 && Fault::in(response.body).code != "NoSuchBucket";
  }

  RemoteError refusal(std::string_view action, const std::string& key,
                      const net::Response& response) override {
    Fault fault = Fault::in(response.body);
    const std::string_view remark =
        response.ok() && fault.code.empty() ? ", but not as S3 does; check AWS_ENDPOINT_URL" : "";
    return RemoteError(
        cat(cannot(action, key), service().explain(response.status, fault, permission_to(action)), remark),
        response.status, fault.code);
  }

  std::string tag_of(const net::Response& head, std::string_view) const override {
    std::string etag = head.header("etag");
    // A proxy that may compress marks it as weak, and then it would match nothing.
    if (etag.starts_with("W/")) etag.erase(0, 2);
    const std::string generation = head.header("x-goog-generation");
    return generation.empty() ? etag : etag + generation_mark + generation;
  }

  std::string etag_in(const std::string& tag) const override {
    return tag.substr(0, tag.find(generation_mark));
  }

  const std::string bucket_;
  const std::string prefix_;
  std::string location_;
  mutable Guarded<std::unique_ptr<Service>> service_;
  mutable Guarded<std::string> endpoint_;
  std::atomic<bool> answered_ = false;
  std::atomic<Quoting> quoting_ = Quoting::unknown;
  std::atomic<bool> takes_batches_ = true;
  /// Only once the server asks, since MD5 is slower than the SHA-256 that is signed anyway.
  std::atomic<bool> needs_md5_ = false;
};

}  // namespace

std::shared_ptr<Backend> open_bucket(std::string bucket, std::string prefix) {
  return std::make_shared<Bucket>(std::move(bucket), std::move(prefix));
}

}  // namespace mstore::remote::s3
