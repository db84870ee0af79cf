#include "remote/backends/s3/signer.hpp"

#include <algorithm>
#include <vector>

#include "base/sha256.hpp"
#include "base/text.hpp"
#include "net/dates.hpp"

namespace mstore::remote::s3 {
namespace {

std::string raw_text(const Sha256& sum) {
  return std::string(text_of(std::as_bytes(std::span(sum.bytes))));
}

Sha256 hmac(std::string key, std::string_view message) {
  constexpr std::size_t block = 64;
  if (key.size() > block) key = raw_text(Sha256::of(bytes_of(key)));
  key.resize(block);
  const auto hash_under = [&](char mask, std::string_view text) {
    std::string pad = key;
    for (char& c : pad) c = static_cast<char>(c ^ mask);
    return Sha256Stream().add(bytes_of(pad)).add(bytes_of(text)).finish();
  };
  return hash_under(0x5c, raw_text(hash_under(0x36, message)));
}

/// Proxies may change or drop the others.
bool is_signed(std::string_view header) {
  return header == "host" || header.starts_with("x-") || header.starts_with("if-") ||
         header.starts_with("content-");
}

std::string with_single_spaces(std::string_view value) {
  std::string out(trimmed(value));
  std::ranges::replace(out, '\t', ' ');
  out.erase(std::unique(out.begin(), out.end(), [](char a, char b) { return a == ' ' && b == ' '; }),
            out.end());
  return out;
}

}  // namespace

std::string canonical_query(const std::map<std::string, std::string>& parameters) {
  std::map<std::string, std::string> escaped;
  for (const auto& [name, value] : parameters) escaped[net::escape(name)] = net::escape(value);
  std::string query;
  for (const auto& [name, value] : escaped) query += cat(query.empty() ? "" : "&", name, "=", value);
  return query;
}

void sign(net::Request& request, const net::Url& url, const Credentials& credentials,
          const Signing& signing) {
  const bool google = signing.dialect == Dialect::google;
  const std::string family = google ? "GOOG4" : "AWS4";
  const std::string prefix = google ? "x-goog-" : "x-amz-";
  const std::string time = net::compact_iso_date(signing.time);
  request.headers.emplace_back("host", url.authority());
  request.headers.emplace_back(prefix + "date", time);
  request.headers.emplace_back(prefix + "content-sha256", signing.payload_hash);
  if (!credentials.token.empty() && !google)
    request.headers.emplace_back("x-amz-security-token", credentials.token);

  std::map<std::string, std::string> headers;
  for (const auto& [name, value] : request.headers) {
    if (is_signed(name)) headers[name] = with_single_spaces(value);
  }
  std::string lines;
  std::vector<std::string> names;
  for (const auto& [name, value] : headers) {
    lines += cat(name, ":", value, "\n");
    names.push_back(name);
  }
  const std::string canonical = join({request.method, url.path.empty() ? "/" : url.path, url.query, lines,
                                      join(names, ";"), signing.payload_hash},
                                     "\n");

  const std::vector<std::string> scope = {time.substr(0, 8), signing.region, google ? "storage" : "s3",
                                          lower_case(family) + "_request"};
  std::string key = family + credentials.secret;
  for (const std::string& part : scope) key = raw_text(hmac(key, part));
  const std::string algorithm = family + "-HMAC-SHA256";
  const Sha256 signature =
      hmac(key, join({algorithm, time, join(scope, "/"), Sha256::of(bytes_of(canonical)).hex()}, "\n"));
  request.headers.emplace_back("authorization",
                               cat(algorithm, " Credential=", credentials.id, "/", join(scope, "/"),
                                   ", SignedHeaders=", join(names, ";"), ", Signature=", signature.hex()));
}

}  // namespace mstore::remote::s3
