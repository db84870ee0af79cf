#include "remote/backends/s3/service.hpp"

#include <algorithm>
#include <utility>

#include "base/sha256.hpp"
#include "base/text.hpp"
#include "net/dates.hpp"

namespace mstore::remote::s3 {
namespace {

bool is_about_the_key(std::string_view code) {
  return code == "ExpiredToken" || code == "TokenRefreshRequired" || code == "InvalidToken" ||
         code == "InvalidTokenId" || code == "InvalidAccessKeyId" || code == "SignatureDoesNotMatch";
}

/// The second comes from a region that accounts must opt in to.
bool is_about_the_region(std::string_view code) {
  return code == "PermanentRedirect" || code == "IllegalLocationConstraintException";
}

std::string advice_on(int status, std::string_view code, std::string_view permission, bool is_signed,
                      bool is_custom) {
  const std::string_view elsewhere =
      is_custom ? "" : ", or set AWS_ENDPOINT_URL for a service other than AWS";
  if (code == "NoSuchBucket") return cat("create the bucket or check its name", elsewhere);
  if (status / 100 == 3 || is_about_the_region(code)) return "check AWS_REGION and AWS_ENDPOINT_URL";
  if (code == "ExpiredToken" || code == "TokenRefreshRequired") return "renew the key";
  if (is_about_the_key(code)) return cat("check the key's id, secret and token", elsewhere);
  if (code == "RequestTimeTooSkewed") return "set this host's clock";
  if (code == "InvalidObjectState") return "restore the object, and let no lifecycle rule archive a remote";
  if (status != 401 && status != 403) return "";
  if (!is_signed) return "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
  return cat("it needs the permission ", permission);
}

}  // namespace

Service::Service(const std::string& bucket)
    : address_(settings_, bucket),
      attempts_(settings_.count("AWS_MAX_ATTEMPTS", "max_attempts").value_or(0)),
      client_(settings_.get("AWS_CA_BUNDLE", "ca_bundle")) {
  const std::string region = configured_region(settings_);
  *region_.lock() = region.empty() ? "us-east-1" : region;
  google_ = cat(".", url().host).ends_with(".storage.googleapis.com");
}

net::Url Service::url() {
  const std::string region = *region_.lock();
  return address_.in_region(region);
}

net::Response Service::send(const net::Call& call, Operation& operation) {
  KeyKeeper::Key key = keys_.current(call);
  bool moved = false, set_clock = false, renewed = false;
  for (;;) {
    const std::string region = *region_.lock();
    net::Url target = address_.in_region(region);
    if (!operation.key.empty() || target.path.empty()) target.path += "/" + net::escape(operation.key, "/");
    target.query = canonical_query(operation.query);
    net::Request request = operation.request;
    request.url = target.text();
    if (!key->id.empty()) {
      if (operation.payload_hash.empty()) operation.payload_hash = Sha256::of(request.body).hex();
      const bool on_generation = std::ranges::any_of(
          request.headers, [](const auto& header) { return header.first.starts_with("x-goog-"); });
      sign(request, target, *key,
           {on_generation ? Dialect::google : Dialect::amazon, region,
            std::chrono::system_clock::now() + std::chrono::seconds(skew_seconds_), operation.payload_hash});
    }
    net::Response response = client_.send(call, request);
    if (response.headers.contains("x-guploader-uploadid")) google_ = true;
    if (response.status < 301 || response.status > 403 || response.status == 304) return response;

    const Fault fault = Fault::in(response.body);
    if (!moved && learn_region(call, response, fault, region)) {
      moved = true;
    } else if (const auto date = net::parse_http_date(response.header("date"));
               date && fault.code == "RequestTimeTooSkewed" && !std::exchange(set_clock, true)) {
      skew_seconds_ = (*date - std::chrono::floor<std::chrono::seconds>(response.arrived)).count();
    } else if ((is_about_the_key(fault.code) || (key->id.empty() && response.status == 403)) &&
               !std::exchange(renewed, true)) {
      key = keys_.replace(call, key);
      if (!key) return response;
    } else {
      return response;
    }
  }
}

bool Service::learn_region(const net::Call& call, const net::Response& response, const Fault& fault,
                           const std::string& tried) {
  std::string region = response.header("x-amz-bucket-region");
  if (region.empty() && fault.code != "AccessDenied") region = fault.region;
  if (region.empty() && is_about_the_region(fault.code)) {
    // The bucket itself tells anyone where it is.
    const net::Request head{.method = "HEAD", .url = address_.in_region(tried).text()};
    region = client_.send(call, head).header("x-amz-bucket-region");
  }
  if (!is_region(region) || region == tried) return false;
  *region_.lock() = region;
  return true;
}

std::string Service::explain(int status, const Fault& fault, std::string_view permission) {
  const KeyKeeper::Key key = keys_.last();
  const bool is_signed = !key->id.empty();
  const std::string advice = advice_on(status, fault.code, permission, is_signed, address_.is_custom());
  return cat(
      printable(url().origin()), " answers ", fault.describe(status, {key->token, key->secret}),
      is_signed ? " to the key from " + key->source : " to an unsigned request, since no key was found",
      advice.empty() ? "" : "; ", advice);
}

}  // namespace mstore::remote::s3
