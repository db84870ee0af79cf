#include "net/dates.hpp"

#include <algorithm>
#include <array>
#include <cstdio>

namespace mstore::net {
namespace {

/// Negative unless there are that many digits.
int digits_at(std::string_view text, std::size_t position, std::size_t count) {
  int value = 0;
  for (std::size_t i = position; i < position + count; ++i) {
    if (i >= text.size() || text[i] < '0' || text[i] > '9') return -1;
    value = value * 10 + (text[i] - '0');
  }
  return value;
}

/// `clock` starts with "08:49:37".
std::optional<std::chrono::sys_seconds> moment(int year, int month, int day, std::string_view clock) {
  const int hour = digits_at(clock, 0, 2), minute = digits_at(clock, 3, 2), second = digits_at(clock, 6, 2);
  if (year < 1970 || year > 2200 || std::min({month, day, hour, minute, second}) < 0) return std::nullopt;
  const std::chrono::year_month_day date = std::chrono::year(year) / month / day;
  if (!date.ok() || hour > 23 || minute > 59 || second > 60) return std::nullopt;
  return std::chrono::sys_days(date) + std::chrono::seconds(hour * 3600 + minute * 60 + second);
}

}  // namespace

std::optional<std::chrono::sys_seconds> parse_http_date(std::string_view text) {
  if (text.size() != 29 || !text.ends_with(" GMT")) return std::nullopt;
  const std::size_t month = std::string_view("JanFebMarAprMayJunJulAugSepOctNovDec").find(text.substr(8, 3));
  if (month == std::string_view::npos || month % 3 != 0) return std::nullopt;
  return moment(digits_at(text, 12, 4), static_cast<int>(month / 3 + 1), digits_at(text, 5, 2),
                text.substr(17));
}

std::optional<std::chrono::sys_seconds> parse_iso_date(std::string_view text) {
  if (text.size() < 19) return std::nullopt;
  const auto time =
      moment(digits_at(text, 0, 4), digits_at(text, 5, 2), digits_at(text, 8, 2), text.substr(11));
  const std::string_view zone = text.substr(std::min(text.find_first_not_of(".0123456789", 19), text.size()));
  if (!time || zone.empty() || zone == "Z" || zone == "UTC") return time;
  const int hours = digits_at(zone, 1, 2), minutes = digits_at(zone, zone.size() == 6 ? 4 : 3, 2);
  if ((zone[0] != '+' && zone[0] != '-') || zone.size() > 6 || hours < 0 || minutes < 0) return std::nullopt;
  return *time + std::chrono::minutes((hours * 60 + minutes) * (zone[0] == '+' ? -1 : 1));
}

std::string compact_iso_date(std::chrono::system_clock::time_point time) {
  const auto day = std::chrono::floor<std::chrono::days>(time);
  const std::chrono::year_month_day date(day);
  const auto second = static_cast<int>(std::chrono::floor<std::chrono::seconds>(time - day).count());
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "%04d%02u%02uT%02d%02d%02dZ", static_cast<int>(date.year()),
                static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()), second / 3600,
                second / 60 % 60, second % 60);
  return text.data();
}

}  // namespace mstore::net
