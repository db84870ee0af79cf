#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "mstore/value.hpp"

namespace mstore::cli {

enum class Style : std::uint8_t { plain, bold, dim, red, green, yellow, cyan };

/// Colours text if standard output is a terminal and `NO_COLOR` is not set.
std::string styled(const std::string& text, Style style);

/// The caller escapes users' text, since the line may hold colours.
void print(const std::string& line);
void print_json(const Value& value);
void print_json_line(const Value& value);
/// As they are, unless to a terminal, which gets them escaped but for tabs and the ends of lines.
void print_bytes(std::string_view bytes);
/// Throws if any output has been lost.
void flush_output();

/// Empty unless standard output is a terminal.
std::optional<std::size_t> output_columns();

/// How long the line of a progress bar may be; 0 if standard error is no terminal.
std::size_t bar_columns();
/// The line stays until the next bar or any other output.
void show_bar(const std::string& line);
void clear_bar();

/// These write to standard error, and escape the message.
void complain(const std::string& message);
void warn(const std::string& message);

/// "1.50 MiB".
std::string size_text(std::uint64_t bytes);
/// "33.4%". `whole` is not 0.
std::string share_text(std::uint64_t part, std::uint64_t whole);
/// "81,912,576".
std::string count_text(std::uint64_t count);
/// "1 tensor", "2 tensors".
std::string counted(std::uint64_t count, const std::string& noun);
std::string number_text(double value);
std::string time_text(std::chrono::system_clock::time_point time);

}  // namespace mstore::cli
