#include "net/http.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <new>
#include <thread>

#include "base/fork.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "net/curl.hpp"
#include "net/url.hpp"

namespace mstore::net {
namespace {

using std::chrono::milliseconds;
using SteadyClock = std::chrono::steady_clock;

constexpr milliseconds tick{50};
constexpr milliseconds longest_connect{10'000};
/// A request that moves less than this within its timeout has stalled.
constexpr std::int64_t least_progress = 1024;
constexpr long buffer_size = 512 << 10;
constexpr std::size_t most_header_bytes = 256 << 10;
constexpr std::size_t most_idle_lines = 256;

// By number, since older headers lack them. An older library refuses them, which does no harm.
constexpr int quick_exit_option = CURLOPTTYPE_LONG + 322;
constexpr int ca_path_info = CURLINFO_STRING + 62;

}  // namespace

/// One connection at a time, for one request at a time. A multi handle of its own lets the waiting thread
/// report, and leaves each connection's decrypting and copying to the thread that wants the bytes.
class Line {
 public:
  explicit Line(std::string to) : origin(std::move(to)) {
    const HoldOffFork hold;
    multi = curl.multi_init();
    easy = curl.easy_init();
    if (multi == nullptr || easy == nullptr) throw std::bad_alloc();
  }
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() {
    // In a child, closing would speak on the parent's connection.
    if (!owner.is_this_process()) return;
    const HoldOffFork hold;
    curl.easy_cleanup(easy);
    curl.multi_cleanup(multi);
  }

  static curl_socket_t open_socket(void* line, curlsocktype, curl_sockaddr* address) {
    const HoldOffFork hold;
    const int socket = ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    if (socket < 0) return CURL_SOCKET_BAD;
    close_in_children(socket);
    static_cast<Line*>(line)->sockets_.push_back(socket);
    return socket;
  }

  static int close_socket(void* line, curl_socket_t socket) {
    const HoldOffFork hold;
    stop_closing_in_children(socket);
    std::erase(static_cast<Line*>(line)->sockets_, socket);
    return ::close(socket);
  }

  /// What the kernel has taken and the peer has not. On a slow link it takes long to drain.
  std::int64_t unacknowledged_bytes() const {
    std::int64_t total = 0;
    for (const int socket : sockets_) {
      if (int bytes = 0; ::ioctl(socket, SIOCOUTQ, &bytes) == 0) total += bytes;
    }
    return total;
  }

  const Curl& curl = Curl::get();
  const Owner owner;
  const std::string origin;
  CURLM* multi = nullptr;
  CURL* easy = nullptr;

 private:
  std::vector<int> sockets_;
};

namespace {

/// Whom to believe about a server's name.
struct Trust {
  /// A file or a folder. Empty for the system's.
  std::string path;
  /// The variable that names it, or that would.
  const char* setting = nullptr;
  /// Tries the system's folder of certificates without its file, which OpenSSL would parse whole for each
  /// connection.
  bool folder_only = false;
};

/// One request on a line.
class Exchange {
 public:
  Exchange(Line& line, const Call& call, const Request& request, const Url& url, const Trust& trust)
      : line_(line), curl_(line.curl), call_(call), request_(request), url_(url), trust_(trust) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() {
    const HoldOffFork hold;
    curl_.multi_remove_handle(line_.multi, line_.easy);
    curl_.easy_reset(line_.easy);
    curl_.slist_free_all(headers_);
  }

  /// Empty if the server is not trusted by a part of the system's certificates. Nothing was sent then.
  std::optional<Response> run() {
    {
      const HoldOffFork hold;
      set_connection();
      set_trust();
      set_message();
      if (curl_.multi_add_handle(line_.multi, line_.easy) != CURLM_OK) throw std::bad_alloc();
    }
    const CURLcode result = wait();
    if (thrown_) std::rethrow_exception(thrown_);
    // A server that refuses an upload may hang up before it has all of it.
    const bool refused_early = head_complete_ && !response_.ok() && result == CURLE_SEND_ERROR;
    if ((result == CURLE_OK && head_complete_) || cut_short_ || refused_early) return std::move(response_);
    if (result == CURLE_PEER_FAILED_VERIFICATION && left_out_file_) return std::nullopt;
    throw failure(result == CURLE_OK ? CURLE_GOT_NOTHING : result);
  }

 private:
  template <typename Value>
  CURLcode set(int option, Value value) const {
    // Called as a function of an int, since the enumeration may not reach to a later option.
    return reinterpret_cast<CURLcode (*)(CURL*, int, ...)>(reinterpret_cast<void*>(curl_.easy_setopt))(
        line_.easy, option, value);
  }

  void set_connection() {
    set(CURLOPT_URL, url_.text().c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_ERRORBUFFER, detail_.data());
    set(CURLOPT_NOSIGNAL, 1L);
    // Giving up must not wait for the thread that looks up a name.
    set(quick_exit_option, 1L);
    set(CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(std::min(timeout_, longest_connect).count()));
    set(CURLOPT_TCP_KEEPALIVE, 1L);
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_BUFFERSIZE, buffer_size);
    set(CURLOPT_UPLOAD_BUFFERSIZE, buffer_size);
    set(CURLOPT_OPENSOCKETFUNCTION, &Line::open_socket);
    set(CURLOPT_OPENSOCKETDATA, &line_);
    set(CURLOPT_CLOSESOCKETFUNCTION, &Line::close_socket);
    set(CURLOPT_CLOSESOCKETDATA, &line_);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    if (request_.netrc) set(CURLOPT_NETRC, static_cast<long>(CURL_NETRC_OPTIONAL));
    // libcurl reads the other variables, and applies `no_proxy` to this one too.
    const std::string proxy = proxy_variable();
    if (request_.direct || proxy == "HTTP_PROXY")
      set(CURLOPT_PROXY, request_.direct ? "" : environment_variable("HTTP_PROXY").c_str());
  }

  /// The one that applies, unless `no_proxy` names the host.
  std::string proxy_variable() const {
    if (request_.direct) return "";
    const bool secure = url_.scheme == "https";
    // Under CGI, a client's header sets HTTP_PROXY.
    const char* const capitals = secure                                           ? "HTTPS_PROXY"
                                 : environment_variable("REQUEST_METHOD").empty() ? "HTTP_PROXY"
                                                                                  : "";
    for (const char* name : {secure ? "https_proxy" : "http_proxy", capitals, "all_proxy", "ALL_PROXY"}) {
      if (!environment_variable(name).empty()) return name;
    }
    return "";
  }

  void set_trust() {
    constexpr const char* none = nullptr;
    if (!trust_.path.empty()) {
      const bool is_folder = ::access((trust_.path + "/.").c_str(), F_OK) == 0;
      for (const int option : {CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO})
        set(option, is_folder ? none : trust_.path.c_str());
      for (const int option : {CURLOPT_CAPATH, CURLOPT_PROXY_CAPATH})
        set(option, is_folder ? trust_.path.c_str() : none);
    } else if (trust_.folder_only) {
      char* folder = nullptr;
      curl_.easy_getinfo(line_.easy, static_cast<CURLINFO>(ca_path_info), &folder);
      left_out_file_ = folder != nullptr;
      if (left_out_file_) set(CURLOPT_CAINFO, none);
    }
  }

  void set_message() {
    // Waiting for "100 Continue" would cost each upload a round trip.
    add_header("Expect:");
    for (const auto& [name, value] : request_.headers) {
      if (std::ranges::any_of(value, [](unsigned char c) { return (c < ' ' && c != '\t') || c == 127; }))
        throw ArgumentError(cat("the ", name, " header for ", url_.origin(),
                                " would hold a line break or a control character; check the key or token"));
      add_header(value.empty() ? name + ";" : cat(name, ": ", value));
    }
    set(CURLOPT_HTTPHEADER, headers_);
    set(CURLOPT_USERAGENT, "mstore/" MSTORE_VERSION);
    if (request_.method == "HEAD") {
      set(CURLOPT_NOBODY, 1L);
    } else if (request_.method != "GET") {
      set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    }
    if (request_.method == "PUT" || request_.method == "POST" || !request_.body.empty()) {
      set(CURLOPT_UPLOAD, 1L);
      set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
    }
    set(CURLOPT_HEADERFUNCTION, &callback<&Exchange::take_header>);
    set(CURLOPT_WRITEFUNCTION, &callback<&Exchange::take_body>);
    set(CURLOPT_READFUNCTION, &callback<&Exchange::give_body, CURL_READFUNC_ABORT>);
    set(CURLOPT_SEEKFUNCTION, &rewind);
    for (const int option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA})
      set(option, this);
  }

  void add_header(const std::string& line) {
    curl_slist* const longer = curl_.slist_append(headers_, line.c_str());
    if (longer == nullptr) throw std::bad_alloc();
    headers_ = longer;
  }

  CURLcode wait() {
    // Only time spent waiting for the peer counts: not a slow receiver's, nor that of a stopped process.
    SteadyClock::duration idle{};
    std::int64_t mark = 0;
    for (SteadyClock::time_point next_report = SteadyClock::now() + tick;;) {
      if (const std::optional<CURLcode> result = advance()) return *result;
      if (SteadyClock::now() >= next_report) {
        call_.report();
        next_report = SteadyClock::now() + tick;
        curl_off_t uploaded = 0;
        curl_.easy_getinfo(line_.easy, CURLINFO_SIZE_UPLOAD_T, &uploaded);
        const std::int64_t moved = received_ + uploaded - line_.unacknowledged_bytes();
        if (std::abs(moved - mark) >= least_progress) {
          mark = moved;
          idle = {};
        }
        if (idle >= timeout_) return CURLE_OPERATION_TIMEDOUT;
      }
      const SteadyClock::time_point before = SteadyClock::now();
      int ready = 0;
      curl_.multi_wait(line_.multi, nullptr, 0, static_cast<int>(tick.count()), &ready);
      // It returns at once while it has no socket to wait for.
      if (ready == 0 && SteadyClock::now() - before < std::chrono::microseconds(100))
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      idle += std::min<SteadyClock::duration>(SteadyClock::now() - before, 2 * tick);
    }
  }

  std::optional<CURLcode> advance() {
    int count = 0;
    hold_.emplace();
    const CURLMcode code = curl_.multi_perform(line_.multi, &count);
    hold_.reset();
    if (code != CURLM_OK) return CURLE_OUT_OF_MEMORY;
    const CURLMsg* const message = curl_.multi_info_read(line_.multi, &count);
    if (message != nullptr && message->msg == CURLMSG_DONE) return message->data.result;
    return std::nullopt;
  }

  /// libcurl holds none of OpenSSL's locks here, so a fork may go ahead, and the caller's code may wait.
  template <std::size_t (Exchange::*handle)(std::span<char>), std::size_t stop = 0>
  static std::size_t callback(char* data, std::size_t size, std::size_t count, void* opaque) {
    auto& self = *static_cast<Exchange*>(opaque);
    const bool held = self.hold_.has_value();
    self.hold_.reset();
    std::size_t result = stop;
    try {
      if (!self.thrown_) result = (self.*handle)({data, size * count});
    } catch (...) {
      self.thrown_ = std::current_exception();
    }
    if (held) self.hold_.emplace();
    return result;
  }

  std::size_t take_header(std::span<char> data) {
    header_bytes_ += data.size();
    if (header_bytes_ > most_header_bytes)
      throw ConnectionError(ConnectionError::Kind::lasting, cat(url_.origin(), " sends headers without end"));
    // What follows the head is a trailer.
    if (head_complete_) return data.size();
    const std::string_view line = trimmed({data.data(), data.size()});
    if (line.starts_with("HTTP/")) {
      response_ = {};
      const std::string_view rest = trimmed(line.substr(std::min(line.find(' '), line.size())));
      std::from_chars(rest.data(), rest.data() + rest.size(), response_.status);
    } else if (line.empty()) {
      head_complete_ = response_.status >= 200;
      response_.arrived = std::chrono::system_clock::now();
      received_ += least_progress * head_complete_;
    } else if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string& value = response_.headers[lower_case(line.substr(0, colon))];
      const std::string_view more = trimmed(line.substr(colon + 1));
      if (value != more) value += cat(value.empty() ? "" : ", ", more);
    }
    return data.size();
  }

  std::size_t take_body(std::span<char> data) {
    received_ += std::ssize(data);
    if (response_.ok() && request_.on_received) {
      if (!data.empty()) request_.on_received(response_, std::as_bytes(data));
      return data.size();
    }
    const std::uint64_t room = request_.most_bytes - response_.body.size();
    if (data.size() > room && response_.ok())
      throw RemoteError(cat("the answer from ", printable(url_.shown()), " is longer than the ",
                            request_.most_bytes, " bytes that it may be"),
                        response_.status);
    response_.body.append(data.data(), std::min<std::uint64_t>(data.size(), room));
    cut_short_ = data.size() > room;
    return cut_short_ ? 0 : data.size();
  }

  std::size_t give_body(std::span<char> room) {
    const std::size_t length = std::min(room.size(), request_.body.size() - position_);
    if (length > 0) std::memcpy(room.data(), request_.body.data() + position_, length);
    position_ += length;
    if (position_ > told_ && request_.on_sent) request_.on_sent(position_ - told_);
    told_ = std::max(told_, position_);
    return length;
  }

  /// libcurl sends a request again by itself if a kept connection turns out to be dead.
  static int rewind(void* opaque, curl_off_t offset, int origin) {
    if (origin != SEEK_SET || offset != 0) return CURL_SEEKFUNC_CANTSEEK;
    static_cast<Exchange*>(opaque)->position_ = 0;
    return CURL_SEEKFUNC_OK;
  }

  ConnectionError failure(CURLcode result) const {
    using enum ConnectionError::Kind;
    std::string cause = printable(trimmed(detail_.data()));
    // It may quote a proxy's address, password and all.
    if (cause.empty() || cause.find('@') != std::string::npos) cause = curl_.easy_strerror(result);
    const std::string proxy = proxy_variable();
    const auto unreachable = [&](ConnectionError::Kind kind, std::string_view advice = "") {
      return ConnectionError(kind,
                             cat("cannot reach ", printable(url_.origin()),
                                 proxy.empty() ? "" : cat(" (", proxy, " is set)"), ": ", cause, advice));
    };
    long request_bytes = 0;
    curl_.easy_getinfo(line_.easy, CURLINFO_REQUEST_SIZE, &request_bytes);
    long tunnel_status = 0;
    curl_.easy_getinfo(line_.easy, CURLINFO_HTTP_CONNECTCODE, &tunnel_status);
    if (tunnel_status >= 300) return unreachable(tunnel_status >= 500 ? refused : lasting);
    switch (result) {
      case CURLE_COULDNT_RESOLVE_PROXY:
      case CURLE_COULDNT_RESOLVE_HOST:
      case CURLE_COULDNT_CONNECT: return unreachable(refused);
      case CURLE_SSL_CONNECT_ERROR: return unreachable(refused, "; if it does not speak TLS, use http://");
      case CURLE_PEER_FAILED_VERIFICATION:
        return unreachable(lasting,
                           cat("; it was checked against ",
                               trust_.path.empty() ? "the system's certificates" : quote(trust_.path),
                               ". To trust a private authority, name its file in ", trust_.setting));
      case CURLE_SSL_CACERT_BADFILE:
        return unreachable(lasting, "; the CA bundle must be a readable file of PEM certificates");
      case CURLE_URL_MALFORMAT:
      case CURLE_UNSUPPORTED_PROTOCOL:
      case CURLE_NOT_BUILT_IN: return unreachable(lasting);
      case CURLE_OPERATION_TIMEDOUT:
        if (request_bytes == 0) {
          cause = cat("no connection within ", std::min(timeout_, longest_connect).count(), " ms");
          return unreachable(connect_timeout);
        }
        return {stalled, cat("the connection to ", printable(url_.origin()), " stalled for ",
                             timeout_.count(), " ms; MSTORE_TIMEOUT sets how many seconds to wait")};
      default: return {cut, cat("the connection to ", printable(url_.origin()), " broke: ", cause)};
    }
  }

  Line& line_;
  const Curl& curl_;
  const Call& call_;
  const Request& request_;
  const Url& url_;
  const Trust& trust_;
  const milliseconds timeout_ = request_.timeout.value_or(patience(call_));

  curl_slist* headers_ = nullptr;
  std::array<char, CURL_ERROR_SIZE> detail_{};
  bool left_out_file_ = false;
  /// Taken while libcurl runs, so that no child inherits one of OpenSSL's locks.
  std::optional<HoldOffFork> hold_;

  std::size_t position_ = 0;
  std::size_t told_ = 0;
  std::size_t header_bytes_ = 0;
  std::int64_t received_ = 0;
  Response response_;
  bool head_complete_ = false;
  bool cut_short_ = false;
  std::exception_ptr thrown_;
};

}  // namespace

bool Response::is_redirect() const {
  return (status >= 301 && status <= 303) || status == 307 || status == 308;
}

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

std::chrono::milliseconds patience(const Call& call) {
  const std::string text = environment_variable("MSTORE_TIMEOUT");
  double seconds = 30;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (!text.empty() &&
      (error != std::errc() || end != text.data() + text.size() || !(seconds >= 0.01 && seconds <= 86400)))
    throw ArgumentError(cat("MSTORE_TIMEOUT is ", quote(text), "; set it to seconds, from 0.01 to 86400"));
  if (call.is_in_a_hurry()) seconds = std::min(seconds, 2.0);
  return milliseconds(static_cast<std::int64_t>(seconds * 1000));
}

struct Client::State {
  std::string ca_bundle;
  std::atomic<bool> folder_suffices = true;
  /// The most recently used is last.
  Guarded<std::vector<std::unique_ptr<Line>>> idle;

  std::unique_ptr<Line> take(const std::string& origin) {
    {
      const auto lines = idle.lock();
      if (!lines->empty() && !lines->front()->owner.is_this_process()) lines->clear();
      const auto found = std::find_if(lines->rbegin(), lines->rend(),
                                      [&](const auto& line) { return line->origin == origin; });
      if (found != lines->rend()) {
        std::unique_ptr<Line> line = std::move(*found);
        lines->erase(std::next(found).base());
        return line;
      }
    }
    return std::make_unique<Line>(origin);
  }

  void keep(std::unique_ptr<Line> line) {
    const auto lines = idle.lock();
    if (lines->size() >= most_idle_lines) lines->erase(lines->begin());
    lines->push_back(std::move(line));
  }

  Trust trust() const {
    if (!ca_bundle.empty()) return {ca_bundle, "AWS_CA_BUNDLE"};
    for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"}) {
      if (std::string path = environment_variable(name); !path.empty()) return {std::move(path), name};
    }
    return {"", "SSL_CERT_FILE", folder_suffices};
  }
};

Client::Client(std::string ca_bundle) : state_(std::make_unique<State>()) {
  state_->ca_bundle = std::move(ca_bundle);
}

Client::~Client() = default;

Response Client::send(const Call& call, const Request& request) const {
  const std::optional<Url> url = Url::parse(request.url);
  if (!url) throw ArgumentError(cat(quote(without_secrets(request.url)), " is not an http or https address"));
  call.report();
  call.count_request();
  std::unique_ptr<Line> line = state_->take(url->origin());
  for (;; state_->folder_suffices = false) {
    const Trust trust = state_->trust();
    std::optional<Response> response = Exchange(*line, call, request, *url, trust).run();
    if (!response) continue;
    state_->keep(std::move(line));
    return std::move(*response);
  }
}

}  // namespace mstore::net
