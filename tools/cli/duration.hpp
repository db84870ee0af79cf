#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace mstore::cli {

/// What a number with no unit means. 0 needs none.
enum class BareNumber : std::uint8_t { seconds, refused };

/// "500ms", "1.5h", "7d". Empty for anything else, and past 100 years.
std::optional<std::chrono::milliseconds> parse_duration(std::string_view text, BareNumber bare);

/// "0:07", "2:05:00".
std::string duration_text(std::chrono::seconds length);

}  // namespace mstore::cli
