#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

namespace mstore::net {

// None of these depends on the locale, and they take the years 1970 to 2200.

/// "Sun, 06 Nov 1994 08:49:37 GMT".
std::optional<std::chrono::sys_seconds> parse_http_date(std::string_view text);
/// "1994-11-06T08:49:37Z", perhaps with a fraction, and with "+01:00", "UTC" or nothing for the Z.
std::optional<std::chrono::sys_seconds> parse_iso_date(std::string_view text);
/// "19941106T084937Z".
std::string compact_iso_date(std::chrono::system_clock::time_point time);

}  // namespace mstore::net
