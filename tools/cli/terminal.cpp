#include "terminal.hpp"

#include <flatbuffers/util.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "console.hpp"
#include "formats/io/json.hpp"
#include "mstore/error.hpp"

namespace mstore::cli {
namespace {

bool bar_showing = false;

bool is_terminal(int descriptor) {
  return ::isatty(descriptor) != 0 && environment_variable("TERM") != "dumb";
}

void write_output(std::string_view bytes) {
  stop_if_interrupted();
  clear_bar();
  std::fwrite(bytes.data(), 1, bytes.size(), stdout);
}

std::string formatted(const char* format, int precision, double value) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), format, precision, value);
  return text.data();
}

/// JSON may leave DEL, the C1 controls and the marks that reorder text as they are, and a terminal acts on
/// them.
std::string inert(const std::string& json) {
  std::string out;
  for (const char* at = json.c_str(); *at != '\0';) {
    const char* start = at;
    const int code = flatbuffers::FromUTF8(&at);
    const std::string_view letter(start, at);
    if (code < 0x7f || printable(letter) == letter) {
      out += letter;
    } else {
      out += "\\u" + flatbuffers::IntToStringHex(code, 4);
    }
  }
  return out;
}

}  // namespace

std::string styled(const std::string& text, Style style) {
  static const bool coloured = is_terminal(STDOUT_FILENO) && environment_variable("NO_COLOR").empty();
  constexpr std::array codes = {"", "1", "2", "31", "32", "33", "36"};
  if (!coloured || style == Style::plain || text.empty()) return text;
  return cat("\033[", codes.at(static_cast<std::size_t>(style)), "m", text, "\033[0m");
}

void print(const std::string& line) {
  write_output(line);
  std::fputc('\n', stdout);
}

void print_json(const Value& value) {
  print(inert(to_json(value, 2)));
}

void print_json_line(const Value& value) {
  print(inert(to_json(value)));
}

void print_bytes(std::string_view bytes) {
  if (::isatty(STDOUT_FILENO) == 0) return write_output(bytes);
  while (!bytes.empty()) {
    const std::size_t end = std::min(bytes.find_first_of("\t\n"), bytes.size());
    write_output(cat(printable(bytes.substr(0, end)), bytes.substr(end, 1)));
    bytes.remove_prefix(std::min(end + 1, bytes.size()));
  }
}

void flush_output() {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return;
  const int code = errno;
  // A signal cuts short a write to a full pipe.
  stop_if_interrupted();
  throw SystemError(code, "write", "standard output");
}

std::optional<std::size_t> output_columns() {
  if (::isatty(STDOUT_FILENO) == 0) return {};
  winsize size{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) return 80;
  return std::max<std::size_t>(size.ws_col, 8);
}

std::size_t bar_columns() {
  static const bool visible = is_terminal(STDERR_FILENO);
  if (!visible) return 0;
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col - 1U : 79;
}

void show_bar(const std::string& line) {
  std::fprintf(stderr, "\r%s\033[K", line.c_str());
  bar_showing = true;
}

void clear_bar() {
  if (std::exchange(bar_showing, false)) std::fputs("\r\033[K", stderr);
}

void complain(const std::string& message) {
  clear_bar();
  std::fprintf(stderr, "mstore: %s\n", printable(message).c_str());
}

void warn(const std::string& message) {
  complain("warning: " + message);
}

std::string size_text(std::uint64_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  constexpr std::array units = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  return cat(formatted("%.*f", value < 10 ? 2 : 1, value), " ", units.at(unit));
}

std::string share_text(std::uint64_t part, std::uint64_t whole) {
  const double percent = 100 * static_cast<double>(part) / static_cast<double>(whole);
  return formatted("%.*f", 1, part < whole ? std::min(percent, 99.9) : percent) + "%";
}

std::string count_text(std::uint64_t count) {
  std::string digits = std::to_string(count);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string counted(std::uint64_t count, const std::string& noun) {
  return cat(count_text(count), " ", noun, count == 1 ? "" : "s");
}

std::string number_text(double value) {
  return formatted("%.*g", 4, value);
}

std::string time_text(std::chrono::system_clock::time_point time) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm local{};
  ::localtime_r(&seconds, &local);
  std::array<char, 64> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", &local);
  return text.data();
}

}  // namespace mstore::cli
