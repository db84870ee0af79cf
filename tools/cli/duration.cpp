#include "duration.hpp"

#include <array>
#include <charconv>
#include <utility>

#include "base/text.hpp"

namespace mstore::cli {

std::optional<std::chrono::milliseconds> parse_duration(std::string_view text, BareNumber bare) {
  using namespace std::chrono_literals;
  constexpr std::array<std::pair<std::string_view, std::chrono::milliseconds>, 6> units = {
      {{"ms", 1ms}, {"s", 1s}, {"m", 1min}, {"h", 1h}, {"d", 24h}, {"w", 168h}}};
  double count = 0;
  const auto [end, fault] =
      std::from_chars(text.data(), text.data() + text.size(), count, std::chars_format::fixed);
  if (fault != std::errc()) return std::nullopt;
  std::string_view unit(end, text.data() + text.size());
  if (unit.empty() && (bare == BareNumber::seconds || count == 0)) unit = "s";
  for (const auto& [name, each] : units) {
    const std::chrono::duration<double, std::milli> length = count * each;
    // NaN is not at least 0 either.
    if (name == unit && count >= 0 && length <= std::chrono::years(100))
      return std::chrono::ceil<std::chrono::milliseconds>(length);
  }
  return std::nullopt;
}

std::string duration_text(std::chrono::seconds length) {
  const auto two_digits = [](std::int64_t number) { return cat(number < 10 ? "0" : "", number); };
  const std::int64_t seconds = length.count();
  const std::string minutes =
      seconds < 3600 ? cat(seconds / 60) : cat(seconds / 3600, ":", two_digits(seconds / 60 % 60));
  return cat(minutes, ":", two_digits(seconds % 60));
}

}  // namespace mstore::cli
