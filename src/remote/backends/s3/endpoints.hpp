#pragma once

#include <optional>
#include <string>

#include "net/url.hpp"
#include "remote/backends/s3/settings.hpp"

namespace mstore::remote::s3 {

bool is_region(std::string_view text);
/// Empty if the settings name none. Throws `ArgumentError` for a malformed one, as do the others.
std::string configured_region(const Settings& settings);

/// `origin` is the setting's name, for a message.
net::Url endpoint_url(const std::string& text, const std::string& origin);
/// Where a web identity is exchanged for a key.
net::Url token_service(const Settings& settings);

/// Where a bucket is.
class BucketAddress {
 public:
  BucketAddress(const Settings& settings, std::string bucket);

  /// With no slash at its end.
  net::Url in_region(const std::string& region) const;
  bool is_custom() const { return custom_.has_value(); }

 private:
  std::string bucket_;
  std::optional<net::Url> custom_;
  bool in_host_ = false;
  bool fips_;
  bool dual_stack_;
  bool accelerated_;
};

}  // namespace mstore::remote::s3
