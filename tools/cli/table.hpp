#pragma once

#include <string>
#include <vector>

#include "terminal.hpp"

namespace mstore::cli {

/// Prints a sentence, and on a terminal breaks it between words.
void print_wrapped(const std::string& text);

/// Rows of cells in aligned columns. It escapes the cells.
///
/// On a terminal it loses nothing to fit: long cells go on in further lines, and if that is not enough, each
/// row is written as a paragraph. A pipe gets one line for each row.
class Table {
 public:
  struct Cell {
    Cell(std::string content, Style look = Style::plain) : text(std::move(content)), style(look) {}
    Cell(const char* content) : text(content) {}

    std::string text;
    Style style = Style::plain;
  };

  /// One letter for each column: 'l' or 'r'. Only those of 'l' are broken.
  explicit Table(std::string alignments) : alignments_(std::move(alignments)) {}

  void heading(const std::vector<std::string>& titles);
  void add(std::vector<Cell> cells);
  void print() const;

 private:
  using Row = std::vector<Cell>;
  using Widths = std::vector<std::size_t>;

  /// False if it cannot be done.
  bool narrow(Widths& widths, std::size_t columns) const;
  void print_line(const Row& row, const Widths& widths) const;
  void print_broken(const Row& row, const Widths& widths) const;
  void print_paragraphs(std::size_t columns) const;

  std::string alignments_;
  bool has_heading_ = false;
  std::vector<Row> rows_;
};

}  // namespace mstore::cli
