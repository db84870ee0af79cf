#include "remote/backends/web.hpp"

#include <algorithm>
#include <limits>

#include "base/report.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "net/dates.hpp"
#include "net/url.hpp"

namespace mstore::remote {
namespace {

constexpr std::uint64_t no_end = std::numeric_limits<std::uint64_t>::max();
/// An attempt that brings this much is not counted against the request.
constexpr std::uint64_t real_progress = 64 << 10;
constexpr std::uint64_t most_error_bytes = 64 << 10;

/// Ends a request whose further bytes are of no use.
struct Enough {};

net::Request reading_request() {
  return {.headers = {{"accept-encoding", "identity"}}, .most_bytes = most_error_bytes};
}

/// Empty if the answer's body is the object's bytes.
std::string fault_in_form(const net::Response& head) {
  const std::string encoding = lower_case(head.header("content-encoding"));
  // Some tools leave "aws-chunked" on the objects that they copy.
  if (!encoding.empty() && encoding != "identity" && encoding != "aws-chunked")
    return cat("the server encodes it as ", quote(encoding), "; have it serve the files as they are");
  if (head.status != 200 && head.status != 206)
    return cat("the server answers ", head.status, ", without it");
  return "";
}

/// Passes the wanted bytes of an object on, once each, from any number of answers.
class Reception {
 public:
  Reception(const Get& request, std::string cannot_read)
      : request_(request),
        cannot_read_(std::move(cannot_read)),
        next_(request.range ? request.range->offset : 0),
        end_(request.range ? next_ + std::min(request.range->length, no_end - 1 - next_) : no_end) {}

  /// Starts an attempt. Empty for the whole object.
  std::string range_header() {
    position_.reset();
    if (end_ == no_end) return next_ == 0 ? "" : cat("bytes=", next_, "-");
    return cat("bytes=", next_, "-", end_ - 1);
  }

  void take(const net::Response& head, std::span<const std::byte> part) {
    if (!position_) begin(head);
    if (is_too_short()) throw Enough();
    const std::uint64_t skipped = std::min<std::uint64_t>(next_ - *position_, part.size());
    const std::uint64_t wanted = std::min(part.size() - skipped, end_ - next_);
    if (wanted > 0) request_.receive(part.subspan(skipped, wanted));
    next_ += wanted;
    *position_ += skipped + wanted;
    if (skipped + wanted < part.size()) throw Enough();
  }

  /// The answer has come to its proper end.
  void finish(const net::Response& head) {
    if (!position_) begin(head);
    if (head.status == 200 && !size_) size_ = position_;
  }

  /// The server says that there is nothing at `next()`.
  void end_here() { size_ = next_; }

  std::uint64_t next() const { return next_; }
  bool is_complete() const { return next_ == end_ || (end_ == no_end && size_ == next_); }
  bool is_too_short() const { return size_ && *size_ < (end_ == no_end ? next_ : end_); }
  bool range_was_ignored() const { return range_ignored_; }

 private:
  void begin(const net::Response& head) {
    if (const std::string fault = fault_in_form(head); !fault.empty())
      throw RemoteError(cannot_read_ + fault, head.status);
    if (head.status == 200) {
      position_ = 0;
      size_ = parse_count(head.header("content-length"));
      range_ignored_ |= request_.range && (request_.range->offset > 0 || size_ > end_);
      return;
    }
    const std::optional<ContentRange> range = ContentRange::parse(head.header("content-range"));
    if (!range || range->first > next_)
      throw RemoteError(cat(cannot_read_, "asked for the bytes from ", next_, ", the server sent the range ",
                            quote(head.header("content-range"))),
                        head.status);
    position_ = range->first;
    size_ = range->total;
  }

  const Get& request_;
  const std::string cannot_read_;
  std::uint64_t next_;
  const std::uint64_t end_;
  /// Where this attempt's answer has got to. Never past `next_`.
  std::optional<std::uint64_t> position_;
  std::optional<std::uint64_t> size_;
  bool range_ignored_ = false;
};

}  // namespace

std::optional<ContentRange> ContentRange::parse(std::string_view text) {
  constexpr std::string_view unit = "bytes ";
  const std::size_t dash = text.find('-');
  const std::size_t slash = text.find('/', dash);
  if (!text.starts_with(unit) || slash == std::string_view::npos) return std::nullopt;
  const auto first = parse_count(text.substr(unit.size(), dash - unit.size()));
  const auto last = parse_count(text.substr(dash + 1, slash - dash - 1));
  const auto total = parse_count(text.substr(slash + 1));
  if (!first || !last || *last < *first || (total ? *total <= *last : text.substr(slash) != "/*"))
    return std::nullopt;
  return ContentRange{*first, *last, total};
}

std::chrono::system_clock::time_point WebBackend::now() const {
  return std::chrono::system_clock::now() + std::chrono::seconds(seconds_ahead_);
}

void WebBackend::note_date(const net::Response& response) {
  const auto date = net::parse_http_date(response.header("date"));
  // A cache's copy bears the date on which it was made.
  if (!date || !response.header("age").empty()) return;
  const std::int64_t ahead = (*date - std::chrono::floor<std::chrono::seconds>(response.arrived)).count();
  // The header is rounded down and has travelled, so a clock that agrees with it is the finer one.
  seconds_ahead_ = ahead >= -2 && ahead <= 1 ? 0 : ahead;
}

std::string WebBackend::cannot(std::string_view action, const std::string& key) const {
  return cat("cannot ", action, " '", printable(location()), "/", printable(key), "': ");
}

Got WebBackend::get(const Call& call, const Get& request) {
  return request.fresh ? get_fresh(call, request) : get_resuming(call, request);
}

Got WebBackend::get_resuming(const Call& call, const Get& request) {
  Reception reception(request, cannot("read", request.key));
  for (net::Retry attempts = retry(call);;) {
    const std::uint64_t before = reception.next();
    const std::string range = reception.range_header();
    net::Request http = reading_request();
    if (!range.empty()) http.headers.emplace_back("range", range);
    // What the caller's code throws must not be taken for a failure of this request.
    std::exception_ptr thrown;
    net::Response response;
    http.on_received = [&](const net::Response& head, std::span<const std::byte> part) {
      try {
        if (response.status == 0) response = head;
        reception.take(head, part);
      } catch (const net::ConnectionError&) {
        thrown = std::current_exception();
        throw Enough();
      }
    };
    std::optional<net::ConnectionError> broken;
    try {
      response = attempt(call, request.key, std::move(http));
      if (response.ok()) reception.finish(response);
    } catch (const net::ConnectionError& error) {
      broken = error;
    } catch (const Enough&) {
      if (thrown) std::rethrow_exception(thrown);
    }

    if (reception.range_was_ignored() && !warned_of_ranges_.exchange(true))
      report_warning(cat("the server of ", quote(location()),
                         " ignores ranges, so each read starts at the beginning of its file; one that serves "
                         "ranges, such as nginx, moves less"));
    if (response.status == 416 && !range.empty()) reception.end_here();
    if (reception.is_complete()) return {Got::Outcome::received, etag_in(response.header("etag"))};
    if (reception.is_too_short()) return {Got::Outcome::too_short};
    if (!broken && says_missing(response)) return {Got::Outcome::missing};
    if (reception.next() - before >= real_progress) {
      attempts.reset();
    } else if (broken) {
      if (!attempts.again(*broken)) throw RemoteError(cannot("read", request.key) + broken->what());
    } else if (response.ok()) {
      if (!attempts.again(response))
        throw RemoteError(cannot("read", request.key) + "the server keeps sending less than was asked for",
                          response.status);
    } else if (!may_pass(response) || !attempts.again(response)) {
      throw refusal("read", request.key, response);
    }
  }
}

Got WebBackend::get_fresh(const Call& call, const Get& request) {
  std::string body;
  net::Request http = reading_request();
  http.headers.emplace_back("cache-control", "no-cache");
  const std::string etag = etag_in(request.unless_tag);
  if (!etag.empty()) http.headers.emplace_back("if-none-match", etag);
  http.on_received = [&](const net::Response&, std::span<const std::byte> part) {
    if (part.size() > request.most_bytes - body.size())
      throw CorruptError(cat(cannot("read", request.key), "it is longer than the ", request.most_bytes,
                             " bytes that it may be; check that the location is an mstore remote"));
    body += text_of(part);
  };
  net::Response response;
  for (net::Retry attempts = retry(call);; body.clear()) {
    try {
      response = attempt(call, request.key, http);
      if (!may_pass(response) || !attempts.again(response)) break;
    } catch (const net::ConnectionError& error) {
      if (!attempts.again(error)) throw RemoteError(cannot("read", request.key) + error.what());
    }
  }
  if (response.status == 304 && !etag.empty()) return {Got::Outcome::unchanged, request.unless_tag};
  if (says_missing(response)) return {Got::Outcome::missing};
  if (response.status != 200) throw refusal("read", request.key, response);
  if (const std::string fault = fault_in_form(response); !fault.empty())
    throw RemoteError(cannot("read", request.key) + fault, response.status);

  const std::string tag = tag_of(response, body);
  if (!tag.empty() && tag == request.unless_tag) return {Got::Outcome::unchanged, tag};
  const ByteRange range = request.range.value_or(ByteRange{0, body.size()});
  if (range.offset > body.size() || range.length > body.size() - range.offset)
    return {Got::Outcome::too_short, tag};
  if (range.length > 0) request.receive(bytes_of(body).subspan(range.offset, range.length));
  return {Got::Outcome::received, tag};
}

}  // namespace mstore::remote
