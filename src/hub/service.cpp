#include "hub/service.hpp"

#include <algorithm>
#include <optional>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/io/json.hpp"

namespace mstore::hub {
namespace {

constexpr int most_redirects = 10;
constexpr std::size_t most_listed_files = 200'000;
constexpr std::size_t most_pages = 2000;
constexpr std::uint64_t largest_page = 32 << 20;
/// The hub counts requests over five minutes.
constexpr std::uint64_t longest_rate_window = 300;
constexpr std::int64_t largest_file = std::int64_t{1} << 40;

net::Url endpoint_url(const std::string& endpoint) {
  const std::optional<net::Url> url = net::Url::parse(endpoint);
  if (url && url->user.empty() && url->query.empty()) return *url;
  throw ArgumentError(cat("HF_ENDPOINT is ", quote(net::without_secrets(endpoint)),
                          "; set it to an http or https address, with no password and no query"));
}

/// Null unless `object` has such a member.
template <typename T>
const T* member_of(const Value& object, const std::string& key) {
  const Value* value = object.get_if<Dict>() != nullptr ? object.as<Dict>().find(key) : nullptr;
  return value != nullptr ? value->get_if<T>() : nullptr;
}

/// From a header such as `<ADDRESS>; rel="next"`. Empty on the last page.
std::string next_page(const std::string& links) {
  const std::size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  const std::size_t open = relation != std::string::npos ? links.rfind('<', relation) : relation;
  return open != std::string::npos ? links.substr(open + 1, links.find('>', open) - open - 1) : "";
}

/// From a header such as `"api";r=0;t=55`. 0 if it does not say.
std::uint64_t seconds_to_reset(std::string limit) {
  std::erase(limit, ' ');
  const std::size_t at = limit.find(";t=");
  if (at == std::string::npos) return 0;
  limit.erase(0, at + 3);
  return parse_count(limit.substr(0, limit.find_first_of(";,"))).value_or(0);
}

}  // namespace

Service::Service(Settings settings, Address address)
    : settings_(std::move(settings)),
      address_(std::move(address)),
      endpoint_(endpoint_url(settings_.endpoint)) {}

net::Url Service::url_of(const std::string& path) const {
  net::Url url = endpoint_;
  const std::size_t query = path.find('?');
  url.path += path.substr(0, query);
  if (query != std::string::npos) url.query = path.substr(query + 1);
  return url;
}

/// Leaves `url` at the last address.
net::Response Service::follow(const net::Call& call, net::Url& url, const net::Request& plain) const {
  for (int redirects = 0; redirects <= most_redirects; ++redirects) {
    if (endpoint_.scheme == "https" && url.scheme != "https")
      refuse_answer(cat("it leads from https to ", quote(url.origin())));
    net::Request request = plain;
    request.url = url.text();
    if (!settings_.token.empty() && url.origin() == endpoint_.origin())
      request.headers.emplace_back("Authorization", "Bearer " + settings_.token);
    net::Response response = client_.send(call, request);
    if (!response.is_redirect()) return response;
    const std::optional<net::Url> next = url.resolve(response.header("location"));
    if (!next) refuse_answer("it redirects to something that is no http or https address");
    url = *next;
  }
  refuse_answer(cat("it redirects more than ", most_redirects, " times"));
}

net::Response Service::ask(const net::Call& call, net::Url& url) const {
  for (net::Retry retry(call);;) {
    try {
      net::Response response = follow(call, url, {.most_bytes = largest_page});
      if (response.ok()) return response;
      wait_or_fail(call, retry, url, response);
    } catch (const net::ConnectionError& error) {
      if (retry.again(error)) continue;
      throw RemoteError(cat("cannot import ", quote(address_.text()), ": ", error.what(),
                            "; check the network and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 to use what "
                            "huggingface_hub has downloaded"));
    }
  }
}

Listing Service::list(const net::Call& call) const {
  net::Url url =
      url_of(cat("/api/models/", address_.repository, "/revision/", net::escape(address_.revision)));
  const std::string answer = ask(call, url).body;
  const Value about = parse_json(answer, url.shown());
  const auto* commit = member_of<std::string>(about, "sha");
  if (commit == nullptr || !is_git_hash(*commit)) refuse_answer("it names no commit");
  if (is_git_hash(address_.revision) && *commit != address_.revision)
    refuse_answer("it names another commit");

  try {
    return list_files(call, *commit);
  } catch (const NotFoundError&) {
    // A mirror's record of a branch can be older than its files, which name their own commit.
    url = url_of(cat("/", address_.repository, "/resolve/", net::escape(address_.revision), "/config.json"));
    const std::string later = follow(call, url, {.method = "HEAD"}).header("x-repo-commit");
    if (is_git_hash(address_.revision) || !is_git_hash(later) || later == *commit) throw;
    return list_files(call, later);
  }
}

Listing Service::list_files(const net::Call& call, const std::string& commit) const {
  Listing listing{commit};
  net::Url url =
      url_of(cat("/api/models/", address_.repository, "/tree/", commit, "?recursive=true&expand=false"));
  for (std::size_t pages = 0; pages < most_pages && listing.files.size() <= most_listed_files; ++pages) {
    const net::Response page = ask(call, url);
    add_page(listing, page.body);
    const std::string link = next_page(page.header("link"));
    if (link.empty()) return listing;
    const std::optional<net::Url> next = url.resolve(link);
    if (!next) refuse_answer("its next page has no http or https address");
    url = *next;
  }
  throw UnsupportedError(cat(quote(address_.text()), " passes the limit of ", most_listed_files, " files in ",
                             most_pages, " pages; download those that you want, and import their folder"));
}

void Service::add_page(Listing& listing, const std::string& page) const {
  const Value entries = parse_json(page, cat("the list of ", address_.text()));
  if (entries.get_if<List>() == nullptr) refuse_answer("its files are not a list");
  for (const Value& entry : entries.as<List>().items) {
    const auto* type = member_of<std::string>(entry, "type");
    if (type == nullptr || *type != "file") continue;
    const auto* path = member_of<std::string>(entry, "path");
    const auto* size = member_of<std::int64_t>(entry, "size");
    const auto* large = member_of<Dict>(entry, "lfs");
    const auto* hash =
        member_of<std::string>(large != nullptr ? *entry.as<Dict>().find("lfs") : entry, "oid");
    if (path == nullptr || size == nullptr || *size < 0 || *size > largest_file)
      refuse_answer("it lists a file with no name, or with no size up to 1 TiB");
    if (!is_safe_file_name(*path)) refuse_answer(cat(quote(*path), " cannot be a file within a folder"));
    listing.files[*path] = {static_cast<std::uint64_t>(*size), hash != nullptr ? *hash : ""};
  }
}

/// Moves the start of `left` past what has come.
net::Response Service::ask_for_range(const net::Call& call, net::Url& url, std::uint64_t size, Range& left,
                                     const Receiver& receiver) const {
  net::Request request;
  const std::string asked = cat(left.begin, "-", left.end - 1);
  if (left.begin > 0 || left.end < size) request.headers.emplace_back("Range", "bytes=" + asked);
  std::optional<std::uint64_t> position;
  request.on_received = [&](const net::Response& head, std::span<const std::byte> bytes) {
    if (!position) {
      if (head.status == 206 && head.header("content-range") != cat("bytes ", asked, "/", size))
        refuse_answer(cat("it sends ", quote(head.header("content-range")), " for ", asked, " of ", size));
      if (head.status != 206 && left.end < size) throw RangesIgnored();
      position = head.status == 206 ? left.begin : 0;
    }
    if (bytes.size() > left.end - *position) refuse_answer("a file is longer than it is listed");
    *position += bytes.size();
    if (*position <= left.begin) return;
    receiver(left.begin, bytes.last(*position - left.begin));
    left.begin = *position;
  };
  return follow(call, url, request);
}

void Service::read(const net::Call& call, const Listing& listing, const std::string& path, Range range,
                   const Receiver& receiver) const {
  const net::Url named =
      url_of(cat("/", address_.repository, "/resolve/", listing.commit, "/", net::escape(path, "/")));
  for (net::Retry retry(call); range.begin < range.end;) {
    net::Url url = places_.lock()->try_emplace(path, named).first->second;
    const bool remembered = url.text() != named.text();
    const std::uint64_t before = range.begin;
    try {
      const net::Response response = ask_for_range(call, url, listing.files.at(path).size, range, receiver);
      if (response.ok() && range.begin < range.end)
        throw net::ConnectionError(net::ConnectionError::Kind::cut, "it is shorter than it is listed");
      (*places_.lock())[path] = response.ok() ? url : named;
      // A signed address expires.
      if (response.ok() || (remembered && !net::is_transient(response.status))) continue;
      wait_or_fail(call, retry, url, response);
    } catch (const net::ConnectionError& error) {
      if (range.begin > before + (1 << 20)) retry.reset();
      if (retry.again(error)) continue;
      throw RemoteError(cat("cannot download ", quote(path), " of ", quote(address_.text()), ": ",
                            error.what(), "; import it again to go on from there"));
    }
  }
}

void Service::wait_or_fail(const net::Call& call, net::Retry& retry, const net::Url& url,
                           const net::Response& response) const {
  if (!net::is_transient(response.status) || !retry.again(response)) fail(url, response);
  const std::uint64_t seconds = response.status == 429 ? seconds_to_reset(response.header("ratelimit")) : 0;
  if (seconds == 0) return;
  if (seconds > longest_rate_window) fail(url, response);
  if (!told_of_limit_.exchange(true))
    report_notice(cat("the hub limits the rate of requests; waiting ", seconds, " s for it"));
  call.pause(std::chrono::seconds(seconds));
}

void Service::refuse_answer(const std::string& cause) const {
  throw FormatError(cat("the answer of ", printable(endpoint_.origin()), " about ", quote(address_.text()),
                        " is refused: ", cause, "; check HF_ENDPOINT"));
}

void Service::fail(const net::Url& url, const net::Response& response) const {
  const int status = response.status;
  const std::string code = printable(response.header("x-error-code").substr(0, 80));
  const std::string model = quote(cat("hf://", address_.repository));
  const std::string page = printable(url_of("/" + address_.repository).shown());
  const std::string answer =
      cat(" (", printable(url.origin()), " answered ", status, code.empty() ? "" : " ", code, ")");
  const bool anonymous = settings_.token.empty();
  const std::string access =
      anonymous ? "set HF_TOKEN to your token, or run 'hf auth login'"
                : cat("check that the token in ", settings_.token_source, " is valid and may read it");
  const bool from_hub = url.origin() == endpoint_.origin();

  if (code == "GatedRepo") {
    throw RemoteError(cat(model, " is gated", answer, "; accept its terms at ", page,
                          ", and once access is granted, ", access),
                      status, code);
  }
  if (code == "RevisionNotFound") {
    throw NotFoundError(cat(model, " has no branch, tag or commit ", quote(address_.revision), answer,
                            "; see ", page, ", or leave out the '@' for main"));
  }
  // The hub tells a stranger no difference between the two.
  const bool looks_missing = code.empty() && from_hub && (status == 404 || (status == 401 && anonymous));
  if (code == "RepoNotFound" || (looks_missing && url.path.find("/api/models/") != std::string::npos)) {
    throw NotFoundError(cat(quote(address_.text()), " does not exist, or is private", answer,
                            "; check its spelling, and if it is private, ", access));
  }
  std::string advice = "try again later";
  if (status == 429) {
    advice = cat("the hub limits the rate of requests, so wait a few minutes",
                 anonymous ? " or set HF_TOKEN, which raises the limit" : "", ", and import it again");
  } else if (from_hub && (status == 401 || status == 403)) {
    advice = cat("if it is gated or private, ask for access at ", page, ", and ", access);
  }
  const std::string said = response.header("x-error-message");
  const bool may_repeat = !said.empty() && (anonymous || said.find(settings_.token) == std::string::npos);
  throw RemoteError(cat("cannot import ", quote(address_.text()), answer,
                        may_repeat ? ": " + quote(said) : "", "; ", advice),
                    status, code);
}

}  // namespace mstore::hub
