#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "mstore/monitor.hpp"
#include "mstore/value.hpp"

namespace mstore::cli {

enum class Style : std::uint8_t { plain, bold, dim, red, green, yellow, cyan };

/// Colours text if standard output is a terminal and `NO_COLOR` is not set.
std::string styled(const std::string& text, Style style);

/// The caller escapes users' text, since the line may hold colours.
void print(const std::string& line);
void print_json(const Value& value);
/// These write to standard error, and escape the message.
void complain(const std::string& message);
void warn(const std::string& message);

/// "1.50 MiB".
std::string size_text(std::uint64_t bytes);
/// "81,912,576".
std::string count_text(std::uint64_t count);
/// "1 tensor", "2 tensors".
std::string counted(std::uint64_t count, const std::string& noun);
std::string number_text(double value);
std::string time_text(std::chrono::system_clock::time_point time);

/// Rows of cells in aligned columns. It escapes the cells.
class Table {
 public:
  struct Cell {
    Cell(std::string content, Style look = Style::plain) : text(std::move(content)), style(look) {}
    Cell(const char* content) : text(content) {}

    std::string text;
    Style style = Style::plain;
  };

  /// One letter for each column: 'l' or 'r'.
  explicit Table(std::string alignments) : alignments_(std::move(alignments)) {}

  void heading(const std::vector<std::string>& titles);
  void add(std::vector<Cell> cells);
  void print() const;

 private:
  std::string alignments_;
  std::vector<std::vector<Cell>> rows_;
};

/// Thrown out of a long call after SIGINT, SIGTERM or SIGHUP, so that it cleans up.
struct Interrupted {
  int signal;
};

/// Shows progress on standard error if that is a terminal, and warnings always.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

 private:
  void show(const Progress& progress);

  std::chrono::steady_clock::time_point next_;
  Monitor monitor_;
};

}  // namespace mstore::cli
