#include "remote/backends/s3/endpoints.hpp"

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore::remote::s3 {
namespace {

std::optional<net::Url> configured_endpoint(const Settings& settings, const std::string& service,
                                            const std::string& own_variable) {
  if (settings.is_true("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls"))
    return std::nullopt;
  for (const std::string& name : {own_variable, std::string("AWS_ENDPOINT_URL")}) {
    if (const std::string text = settings.variable(name); !text.empty()) return endpoint_url(text, name);
  }
  const auto in_services = settings.services.find(service + ".endpoint_url");
  std::string text =
      in_services != settings.services.end() ? in_services->second : settings.in_profile("endpoint_url");
  // A plug-in's way, which many providers' guides still give. Passing it over would send their keys to AWS.
  if (text.empty()) text = settings.in_profile(service + ".endpoint_url");
  if (text.empty()) return std::nullopt;
  return endpoint_url(text, cat("endpoint_url of the profile ", quote(settings.profile)));
}

std::string_view partition_domain(std::string_view region) {
  if (region.starts_with("cn-")) return "amazonaws.com.cn";
  if (region.starts_with("eusc-")) return "amazonaws.eu";
  if (region.starts_with("us-iso-")) return "c2s.ic.gov";
  if (region.starts_with("us-isob-")) return "sc2s.sgov.gov";
  if (region.starts_with("eu-isoe-")) return "cloud.adc-e.uk";
  if (region.starts_with("us-isof-")) return "csp.hci.ic.gov";
  return "amazonaws.com";
}

/// With a dot, it would not match the service's certificate.
bool fits_in_host(std::string_view bucket, bool dots_allowed) {
  return bucket.size() >= 3 && bucket.size() <= 63 && !bucket.starts_with('-') && !bucket.ends_with('-') &&
         bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == std::string_view::npos &&
         (dots_allowed || bucket.find('.') == std::string_view::npos);
}

}  // namespace

bool is_region(std::string_view text) {
  return !text.empty() && text.size() <= 63 && net::escape(text) == text &&
         text.find_first_of(".~") == std::string_view::npos;
}

std::string configured_region(const Settings& settings) {
  std::string region = settings.variable("AWS_REGION");
  if (region.empty()) region = settings.get("AWS_DEFAULT_REGION", "region");
  if (!region.empty() && !is_region(region))
    throw ArgumentError(cat(quote(region), " is not a region; set AWS_REGION to a name such as 'eu-west-1'"));
  return region == "aws-global" ? "" : region;
}

net::Url endpoint_url(const std::string& text, const std::string& origin) {
  std::optional<net::Url> url = net::Url::parse(trimmed(text));
  if (!url || !url->user.empty() || !url->query.empty())
    throw ArgumentError(
        cat(origin, " is ", quote(net::without_secrets(text)),
            "; write it as https://HOST[:PORT] or http://HOST[:PORT], with no user or query"));
  while (url->path.ends_with('/')) url->path.pop_back();
  return *url;
}

net::Url token_service(const Settings& settings) {
  if (std::optional<net::Url> url = configured_endpoint(settings, "sts", "AWS_ENDPOINT_URL_STS")) return *url;
  const std::string region = configured_region(settings);
  const bool fips =
      settings.is_true("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint") && !region.starts_with("us-gov-");
  return {.scheme = "https",
          .host = region.empty() ? "sts.amazonaws.com"
                                 : cat(fips ? "sts-fips." : "sts.", region, ".", partition_domain(region))};
}

BucketAddress::BucketAddress(const Settings& settings, std::string bucket)
    : bucket_(std::move(bucket)),
      custom_(configured_endpoint(settings, "s3", "AWS_ENDPOINT_URL_S3")),
      fips_(settings.is_true("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint")),
      dual_stack_(settings.is_true("AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint") ||
                  settings.is_true("", "s3.use_dualstack_endpoint")),
      accelerated_(settings.is_true("", "s3.use_accelerate_endpoint")) {
  const std::string style = settings.in_profile("s3.addressing_style");
  if (!style.empty() && style != "auto" && style != "path" && style != "virtual")
    throw ArgumentError(cat("addressing_style of the profile ", quote(settings.profile), " is ", quote(style),
                            "; set it to auto, path or virtual"));
  in_host_ = custom_ ? style == "virtual" && !custom_->host_is_an_address() &&
                           fits_in_host(bucket_, custom_->scheme == "http")
                     : style != "path" && fits_in_host(bucket_, false);
}

net::Url BucketAddress::in_region(const std::string& region) const {
  net::Url url = custom_.value_or(net::Url{.scheme = "https"});
  if (!custom_) {
    const char* const stack = dual_stack_ ? "dualstack." : "";
    url.host = accelerated_ && in_host_ && !fips_
                   ? cat("s3-accelerate.", stack, "amazonaws.com")
                   : cat(fips_ ? "s3-fips." : "s3.", stack, region, ".", partition_domain(region));
  }
  if (in_host_) {
    url.host = cat(bucket_, ".", url.host);
  } else {
    url.path += "/" + bucket_;
  }
  return url;
}

}  // namespace mstore::remote::s3
